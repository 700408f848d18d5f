// The table of instructions: what each takes, how its operands must relate, and who runs it.
#pragma once

#include "program/layout.h"

namespace bigru {

// What is known of an instruction before any row.
struct Signature {
  const Program& program;
  Phase phase;
  Index operands, argument;
  std::vector<std::vector<Index>> weights;  // their shapes
};

// An instruction whose operands each lie in their buffer, for one row's sizes.
struct Fitting {
  const Program& program;
  const Instruction& instruction;
  const std::vector<ExpressionValue>& expressions;
  Resolved& resolved;

  View& operator[](Index operand) const { return resolved.views[operand]; }
  const std::vector<Index>& weight(int i) const { return program.constants[instruction.weights[i]].shape; }

  // Records the work, unless the result is empty. Always true, so that it can end a chain of checks.
  bool work(Index parts, Index each) const;
};

enum class Runner {
  Row,          // a kernel of row_ops.cpp; threads may share its parts
  FaultingRow,  // the same, but it may write the row's fault, so one thread runs all its parts
  Executor,     // on the calling thread
  Product,      // on all rows at once, with packed weights
};

struct OpDefinition {
  Op op;
  Runner runner;
  int results;  // how many of the first operands it writes
  bool (*accepts)(const Signature&);
  bool (*fit)(const Fitting&);  // checks the relations between the operands, and counts the work
};

bool is_op(Op op);
const OpDefinition& definition(Op op);

inline bool has_weights(Op op) { return definition(op).runner == Runner::Product; }
inline bool is_row_op(Op op) { return definition(op).runner <= Runner::FaultingRow; }
inline bool may_fault(Op op) { return definition(op).runner == Runner::FaultingRow; }

// The optional parts of a valid recurrent instruction.
inline bool has_input_product(const Instruction& i) {
  return i.op == Op::RecurrentStep && i.weights.size() == 3;
}
inline bool is_projected(const Instruction& i) {
  return i.op == Op::RecurrentSequence && i.weights.size() % 2 == 1;
}
inline bool has_input_layer(const Instruction& i) {
  return i.op == Op::RecurrentSequence && i.weights.size() >= 4;
}
inline bool is_tabled(const Instruction& i) { return std::ssize(i.operands) == 4 + has_input_product(i); }

// The axes of a convolution's windows. Its results have the first three, and then the filters.
enum WindowAxis { kImage, kY, kX, kPoolY, kPoolX, kTapY, kTapX, kChannel };

}  // namespace bigru
