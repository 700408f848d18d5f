// The operations that touch one row only and have no packed weights.
#pragma once

#include "cpu/row.h"
#include "program/ops.h"

namespace bigru {

// Runs the parts [begin, end) of an instruction that fits. Never throws or allocates.
void run_parts(const Kernels& kernels, const Instruction& instruction, const Resolved& resolved, Row& row,
               Index begin, Index end);

}  // namespace bigru
