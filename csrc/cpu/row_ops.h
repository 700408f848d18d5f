// The operations that touch one row only and have no packed weights.
#pragma once

#include "cpu/row.h"

namespace bigru {

constexpr bool is_row_op(Op op) { return op != Op::Bind && op != Op::Host && !has_weights(op); }

// Whether the operation may write the row's fault, so that two threads must not share its parts.
constexpr bool may_fault(Op op) { return op == Op::Guard || op == Op::Gather || op == Op::Scatter; }

// Runs the parts [begin, end) of an instruction that fits. Never throws or allocates.
void run_parts(const Kernels& kernels, const Instruction& instruction, const Resolved& resolved, Row& row,
               Index begin, Index end);

}  // namespace bigru
