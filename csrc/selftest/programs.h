// Small programs, built by hand.
#pragma once

#include "program/program.h"
#include "selftest/selftest.h"

namespace bigru::selftest {

constexpr Index kHidden = 130, kVocabulary = 2053, kLength = 3;

class ProgramBuilder {
 public:
  Program program;

 protected:
  Index number(Index value) {
    program.expressions.push_back({Expression::Kind::Number, value, 0});
    return std::ssize(program.expressions) - 1;
  }
  Index constant(const std::vector<Index>& shape) {
    program.constants.push_back(
        {arrays_.emplace_back(noise(Constant{nullptr, shape}.size(), 0.2f)).data(), shape});
    return std::ssize(program.constants) - 1;
  }
  Operand dense(Index buffer, const std::vector<Index>& shape) {
    Operand operand{buffer, number(0), {}, {}};
    Index stride = Constant{nullptr, shape}.size();
    for (Index size : shape) {
      operand.sizes.push_back(number(size));
      operand.strides.push_back(number(stride /= size));
    }
    return operand;
  }
  Operand buffer(Space space, const std::vector<Index>& shape) {
    program.buffers.push_back(
        {space, space == Space::Constant ? constant(shape) : number(Constant{nullptr, shape}.size())});
    return dense(std::ssize(program.buffers) - 1, shape);
  }
  Operand table(const std::vector<Index>& shape) { return buffer(Space::Constant, shape); }

  static Instruction expose(Role role, std::vector<Operand> operands) {
    return {Op::Expose, Index(role), operands};
  }

 private:
  std::vector<Floats> arrays_;
};

// A BiGRU over the input, whose first output starts a GRU decoder with a screened output layer.
class Decoder : public ProgramBuilder {
 public:
  Decoder() {
    constexpr Index h = kHidden;
    program.vocabulary = kVocabulary;
    const Operand source = buffer(Space::Start, {kLength, 6 * h}),
                  memory = buffer(Space::Start, {kLength, 2 * h});
    const Operand state = buffer(Space::State, {h}), next = buffer(Space::Next, {h});
    const Operand gates = buffer(Space::Step, {3 * h}), logits = buffer(Space::Step, {kVocabulary});
    program.sections[Index(Phase::Start)].instructions = {
        expose(Role::Inputs, {source}),
        {Op::RecurrentSequence,
         0,
         {memory, source, table({2 * h})},
         {constant({2, 3 * h, h}), constant({2, 3 * h})}},
        {Op::Map, Index(Function::Tanh), {state, dense(memory.buffer, {h})}},
        expose(Role::Outputs, {}),
        expose(Role::Slots, {state})};
    Section& step = program.sections[Index(Phase::Step)];
    step.instructions = {
        {Op::Gather, 0, {gates, table({kVocabulary, 3 * h}), buffer(Space::Input, {1})}},
        {Op::RecurrentStep, 0, {next, gates, state}, {constant({3 * h, h}), constant({3 * h})}},
        {Op::Linear,
         Index(Function::Copy),
         {logits, next, table({kVocabulary})},
         {constant({kVocabulary, h})}},
        expose(Role::Scores, {logits}),
        expose(Role::Logits, {logits}),
        expose(Role::Ranking, {logits})};
    step.screened = 2;
    step.instructions[2].needed_for = bit(Role::Scores) | bit(Role::Logits) | bit(Role::Ranking);
  }
};

// Its steps take frames of three values, and give their running sum.
class Accumulator : public ProgramBuilder {
 public:
  Accumulator() {
    const Operand initial = buffer(Space::Start, {3}), frame = buffer(Space::Input, {3});
    const Operand state = buffer(Space::State, {3}), next = buffer(Space::Next, {3});
    program.sections[Index(Phase::Start)].instructions = {expose(Role::Inputs, {initial}),
                                                          {Op::Map, Index(Function::Copy), {state, initial}},
                                                          expose(Role::Outputs, {}),
                                                          expose(Role::Slots, {state})};
    program.sections[Index(Phase::Step)].instructions = {
        {Op::Map, Index(Function::Add), {next, state, frame}}, expose(Role::Outputs, {next})};
  }
};

}  // namespace bigru::selftest
