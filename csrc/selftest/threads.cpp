// The pool, and a small decoder run on it: mostly for ThreadSanitizer to watch.
#include <thread>

#include "selftest/programs.h"
#include "session/session.h"

namespace bigru::selftest {
namespace {

// Each row's sampled tokens, and then the first row's best beam.
std::vector<std::vector<Index>> decode(const Engine& engine, const Floats& input, Index rows, bool logprobs) {
  Request request;
  request.settings = {
      {.max_new_tokens = 4, .top_k = 9, .top_p = 0.9, .temperature = 1, .presence_penalty = 1}};
  request.bos_id = 1;
  request.logprobs = logprobs;
  Host host;
  Executor executor(engine, host);
  Batch batch{rows, nullptr, {input}};
  std::vector<RowFault> faults;
  std::vector<std::vector<Index>> tokens;
  for (const Output& output : generate(executor, batch, request, faults)) tokens.push_back(output.tokens);
  Session session(executor, batch, 1);
  request.beams = 2;
  session.begin(engine.program(), request);
  tokens.push_back(session.beam_search(executor).at(0).at(0).tokens);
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
  const Floats many = noise(40 * kLength * 6 * kHidden, 4);
  check(decode(parallel, many, 40, false) == decode(serial, many, 40, false), "threads start rows apart");
}

void test_frames(const Kernels& kernels) {
  const Accumulator accumulator;
  const Engine engine(accumulator.program, kernels, 1, Format::Float32);
  Host host;
  Executor executor(engine, host);
  const Floats initial{0, 0, 0, 10, 20, 30}, frames{1, 2, 3, 4, 5, 6};
  Batch batch{2, nullptr, {initial}};
  Session session(executor, batch, 2);
  Floats sums(6);
  session.step(executor, frames, Role::Outputs, sums);
  const Index swapped[] = {1, 0};
  Session(session, swapped).step(executor, frames, Role::Outputs, sums);
  check(sums == Floats{15, 27, 39, 5, 7, 9}, "a fork goes on from the frames before it");
  session.step(executor, frames, Role::Outputs, sums);
  check(sums == Floats{2, 4, 6, 18, 30, 42}, "a step takes and gives frames");
}

void test_thread_pool() {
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

  // Each turn reads what every slice wrote in the turn before.
  constexpr Index kTurns = 7;
  bool in_step = true;
  for (int round = 0; round < 60; ++round) {
    const int slices = 2 + round % 4;
    Index sums[kTurns + 1][5] = {{1}};
    pool.run_in_lockstep(slices, kTurns, 0, [&](int slice, Index turn) {
      for (Index sum : sums[turn]) sums[turn + 1][slice] += sum;
      if (round % 20 == 9 && turn == 3 && slice == 1)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    });
    for (Index turn = 1; turn < kTurns; ++turn)
      in_step &= sums[turn + 1][slices - 1] == slices * sums[turn][0];
  }
  check(in_step, "in lockstep, a turn follows all of the one before");
  check(ThreadPool(2, host).threads() == 1, "a second caller works alone");
}

}  // namespace bigru::selftest
