// The operations that touch one row only and have no packed weights.
#pragma once

#include "cpu/row.h"
#include "program/ops.h"

namespace bigru {

// The row's view of an instruction, or null if the row is dead or dies of not fitting it.
inline const Resolved* reach(Row& row, Index place) {
  if (!row.alive()) return nullptr;
  const Resolved& resolved = row.layout->instructions[place];
  if (!resolved.fits) row.fault = {Cause::Shape};
  return resolved.fits ? &resolved : nullptr;
}

// Runs the parts [begin, end) of an instruction that fits. Never throws or allocates.
// `scratch` is the thread's own, with room for the layout's scratch_bytes.
void run_parts(const Kernels& kernels, const Instruction& instruction, const Resolved& resolved, Row& row,
               Index begin, Index end, void* scratch);

// Takes one row through those of the section's instructions [begin, end) that the roles need.
void run_row(const Kernels& kernels, const Section& section, Index begin, Index end, unsigned roles, Row& row,
             void* scratch);

}  // namespace bigru
