// A batch of sequences that one caller owns. `Session` in `bigru_rt/_backends/interface.py` says what each
// method does. After an exception it must be thrown away.
#pragma once

#include "session/scheduler.h"

namespace bigru {

struct RowFault {
  Index row;
  Fault fault;
};

class Session {
 public:
  // Runs the start on the batch's next rows, and takes them off it.
  Session(Executor& executor, Batch& batch, Index rows);
  // Independent copies of some of the other's sequences.
  Session(const Session& other, std::span<const Index> rows);

  std::span<Sequence> sequences() { return sequences_; }
  // Appends those that have not been taken before; the first sequence is row number `first`.
  void take_faults(std::vector<RowFault>& faults, Index first = 0);

  // One step on any input, such as a frame of a signal: `inputs` is [rows, the step's input], and `outputs`
  // [rows, the value that has this role]. It leaves the histories alone.
  void step(Executor& executor, std::span<const float> inputs, Role role, std::span<float> outputs);

  void append(const Ragged<Index>& tokens, Index bos_id);
  void feed(Executor& executor, Index spared);
  // Writes [rows, vocabulary].
  void scores(Executor& executor, std::span<float> scores);
  // Writes one log-probability for each of `targets.data`.
  void score(Executor& executor, const Ragged<Index>& targets, float* logprobs);

  // The request has been checked and outlives the decoding. The first sequence is its row number `first`.
  void begin(const Program& program, const Request& request, Index first = 0);
  std::vector<Output> decode(Executor& executor, Index steps);
  std::vector<std::vector<Hypothesis>> beam_search(Executor& executor);

 private:
  template <class Spared, class Use>
  void force(Executor& executor, unsigned roles, Spared spared, Use use);
  void run(Executor& executor, Index steps);

  std::vector<Sequence> sequences_;
  Scheduler scheduler_;
  const Request* request_ = nullptr;
};

// Prefills and decodes the batch to its end, a chunk at a time.
std::vector<Output> generate(Executor& executor, Batch batch, const Request& request,
                             std::vector<RowFault>& faults);

// The sampler alone, on logits [rows, vocabulary].
std::vector<Draw> sample(const Kernels& kernels, ThreadPool& pool, const float* logits, Index rows,
                         Index vocabulary, const Request& request);

}  // namespace bigru
