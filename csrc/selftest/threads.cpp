// The pool, and a small decoder run on it: mostly for ThreadSanitizer to watch.
#include <thread>

#include "selftest/selftest.h"
#include "session/beam.h"
#include "session/decode.h"

namespace bigru::selftest {
namespace {

constexpr Index kHidden = 130, kVocabulary = 1031, kLength = 3;

// A BiGRU over the input, whose first output starts a GRU decoder with a screened output layer.
class Decoder {
 public:
  Decoder() {
    constexpr Index h = kHidden;
    program.vocabulary = kVocabulary;
    const Operand source = buffer(Space::Start, {kLength, 6 * h}),
                  memory = buffer(Space::Start, {kLength, 2 * h});
    const Operand state = buffer(Space::State, {h}), next = buffer(Space::Next, {h});
    const Operand gates = buffer(Space::Step, {3 * h}), logits = buffer(Space::Step, {kVocabulary});
    const auto expose = [](Role role, std::vector<Operand> operands) {
      return Instruction{Op::Expose, Index(role), operands};
    };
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
        {Op::Gather, 0, {gates, table({kVocabulary, 3 * h}), buffer(Space::Token, {1})}},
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

  Program program;

 private:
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

  std::vector<Floats> arrays_;
};

// Each row's sampled tokens, and then the first row's best beam.
std::vector<std::vector<Index>> decode(const Engine& engine, const Floats& input, Index rows, bool logprobs) {
  Request request;
  request.settings = {
      {.max_new_tokens = 4, .top_k = 9, .top_p = 0.9, .temperature = 1, .presence_penalty = 1}};
  request.prefix = {{1}, {0, 1}};
  request.logprobs = logprobs;
  Host host;
  Executor executor(engine, host);
  Batch batch{rows, nullptr, {input}};
  std::vector<RowFault> faults;
  std::vector<std::vector<Index>> tokens;
  for (const Output& output : generate(executor, batch, request, faults)) tokens.push_back(output.tokens);
  std::vector<Row> started(1);
  executor.prefill(started, batch);
  tokens.push_back(beam_search(executor, started, request, 2, 1, faults).at(0).at(0).tokens);
  return tokens;
}

}  // namespace

void test_decoding(const Kernels& kernels) {
  const Decoder decoder;
  const Floats input = noise(3 * kLength * 6 * kHidden, 3);
  const Engine serial(decoder.program, kernels, 1, Format::Float32),
      parallel(decoder.program, kernels, 4, Format::Float32);
  const auto expected = decode(serial, input, 3, true);
  check(expected[0].size() == 4 && expected[0] != expected[1],
        "the decoder draws tokens that follow its input");
  check(decode(parallel, input, 3, false) == expected, "screened on four threads, as dense on one");
  std::vector<std::vector<Index>> beside;
  std::thread other([&] { beside = decode(parallel, input, 3, false); });
  const auto alone = decode(parallel, input, 1, false);
  other.join();
  check(beside == expected && alone[0] == expected[0], "two callers at once");
  check(parallel.counters.screened > 0 && serial.counters.screened == 0, "both ways of drawing ran");
}

void test_team() {
  Host host;
  ThreadPool pool(5, host);
  std::vector<Index> visits(5), expected(5);
  for (int round = 0; round < 3000; ++round) {
    const int slices = 1 + round % 5;
    pool.run(slices, 0, [&](int slice) {
      ++visits[slice];
      if (round % 500 < 10 && slice == 1)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));  // a stall
    });
    for (int slice = 0; slice < slices; ++slice) ++expected[slice];
    if (round % 100 == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(2));  // the workers fall asleep
  }
  check(visits == expected, "each slice runs once");
  check(ThreadPool(2, host).threads() == 1, "a second caller works alone");
}

}  // namespace bigru::selftest
