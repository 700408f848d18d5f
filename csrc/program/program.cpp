#include "program/program.h"

#include <stdexcept>

#include "program/ops.h"

namespace bigru {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Index Constant::size() const {
  Index total = 1;
  for (Index n : shape) total *= n;
  return total;
}

namespace {

void expect(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("the program is malformed: ") + what);
}

void check_expressions(const Program& program) {
  Index known = 0;
  for (const Expression& expression : program.expressions) {
    const auto& [kind, left, right] = expression;
    expect(at_most(static_cast<Index>(kind), Expression::Kind::Eq), "unknown kind of size");
    if (kind == Expression::Kind::Symbol) {
      expect(left >= 0 && left < program.symbols, "unknown symbol");
    } else if (expression.has_operands()) {
      expect(left >= 0 && left < known && right >= 0 && right < known, "a size refers to a later one");
    }
    ++known;
  }
}

void check_operand(const Program& program, const Operand& operand, Phase phase, bool written) {
  expect(indexes(operand.buffer, program.buffers), "unknown buffer");
  expect(operand.sizes.size() == operand.strides.size() && operand.sizes.size() <= kMaxRank, "bad rank");
  expect(indexes(operand.offset, program.expressions), "unknown size");
  for (const auto* list : {&operand.sizes, &operand.strides})
    for (Index expression : *list) expect(indexes(expression, program.expressions), "unknown size");
  const Space space = program.buffers[operand.buffer].space;
  const bool of_step = space == Space::Step || space == Space::Next;
  if (phase == Phase::Start) {
    expect(!of_step && space != Space::Input, "the start uses a step's buffer");
    expect(!written || space != Space::Constant, "a constant is written");
  } else {
    expect(space != Space::Start, "a step uses the start's scratch");
    expect(!written || of_step, "a step writes outside its own buffers");
  }
}

void check_instruction(const Program& program, const Instruction& instruction, Phase phase) {
  expect(is_op(instruction.op), "unknown operation");
  const OpDefinition& op = definition(instruction.op);
  Signature signature{program, phase, std::ssize(instruction.operands), instruction.argument, {}};
  for (Index weight : instruction.weights) {
    expect(indexes(weight, program.constants), "unknown weight");
    signature.weights.push_back(program.constants[weight].shape);
  }
  expect(signature.weights.empty() != has_weights(instruction.op), "an operation has the wrong weights");
  expect(op.accepts(signature), "an operation has the wrong operands");
  for (const Operand& operand : instruction.operands)
    check_operand(program, operand, phase, &operand - instruction.operands.data() < op.results);
}

// What the outside touches must be checked for every row that gets there, and lie where it expects.
void check_exposure(const Program& program, const Instruction& instruction, Index place, Phase phase) {
  const Role role = Role(instruction.argument);
  expect(instruction.needed_for & bit(role), "an exposed value is never checked");
  expect(role != Role::Inputs || place == 0, "the inputs come late");
  for (const Operand& operand : instruction.operands) {
    check_operand(program, operand, phase, role == Role::Inputs);
    const Space space = program.buffers[operand.buffer].space;
    expect(role != Role::Outputs || space != Space::Start, "an output lies in scratch");
    expect(role != Role::Slots || space == Space::State, "a slot lies outside the state");
  }
}

// A body lies within the one around it, and holds nothing that changes the layout or must run.
void check_loops(std::span<const Instruction> code, int depth) {
  constexpr int kDeepest = 8;
  for (Index i = 0; i < std::ssize(code); ++i) {
    const Instruction& instruction = code[i];
    expect(!depth || (instruction.op != Op::Bind && instruction.op != Op::Expose), "a loop binds or exposes");
    if (instruction.op != Op::Loop) continue;
    expect(depth < kDeepest && at_most(instruction.argument, std::ssize(code) - i - 1), "a loop has no end");
    check_loops(code.subspan(i + 1, instruction.argument), depth + 1);
    i += instruction.argument;
  }
}

void check_section(const Program& program, Section& section, Phase phase) {
  section.exposed.fill(-1);
  check_loops(section.instructions, 0);
  Index place = section.base, bound = program.input_symbols;
  for (const Instruction& instruction : section.instructions) {
    check_instruction(program, instruction, phase);
    expect(phase != Phase::Start || instruction.needed_for == ~0u, "part of the start is optional");
    if (instruction.op == Op::Bind) {
      expect(instruction.argument == bound++, "symbols are bound out of order");
      expect(section.exposed[Index(Role::Outputs)] < 0 && section.exposed[Index(Role::Slots)] < 0,
             "a symbol is bound after the results");
    }
    if (instruction.op == Op::Expose) {
      check_exposure(program, instruction, place, phase);
      section.exposed[instruction.argument] = place;
    }
    ++place;
  }
  const auto exposes = [&](auto... roles) { return ((section.exposed[Index(roles)] >= 0) && ...); };
  if (phase == Phase::Start) {
    expect(bound == program.symbols, "a symbol is never bound");
    expect(exposes(Role::Inputs, Role::Outputs, Role::Slots), "the start lacks inputs, outputs or slots");
  } else if (!section.instructions.empty() && program.vocabulary == 0) {
    expect(exposes(Role::Outputs), "a step gives neither scores nor an output");
  } else if (!section.instructions.empty()) {
    expect(exposes(Role::Scores, Role::Logits, Role::Ranking), "a step lacks its scores");
    expect(program.vocabulary >= 1 && program.vocabulary <= kMaxExact, "bad size of vocabulary");
  }
  if (section.screened == -1) return;
  expect(phase != Phase::Start && indexes(section.screened, section.instructions), "unknown screened layer");
  const Instruction& layer = section.instructions[section.screened];
  expect(layer.op == Op::Linear && layer.argument == Index(Function::Copy) &&
             program.constants[layer.weights[0]].shape[0] == program.vocabulary,
         "the screened layer does not give the logits");
}

}  // namespace

void Program::validate() {
  expect(input_symbols >= 0 && input_symbols <= symbols, "bad number of symbols");
  check_expressions(*this);
  for (const Buffer& buffer : buffers) {
    expect(at_most(static_cast<Index>(buffer.space), Space::Input), "unknown space");
    expect(
        buffer.space == Space::Constant ? indexes(buffer.size, constants) : indexes(buffer.size, expressions),
        "a buffer has no size");
  }
  expect(has(Phase::Step) || !has(Phase::First), "a first step without later ones");
  Index base = 0;
  for (Phase phase : {Phase::Start, Phase::First, Phase::Step}) {
    Section& part = sections[static_cast<int>(phase)];
    part.base = base;
    check_section(*this, part, phase);
    base += std::ssize(part.instructions);
  }
}

}  // namespace bigru
