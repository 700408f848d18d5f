// The loops over steps: feeding, scoring and decoding. `bigru_rt/_backends/interface.py` says what each does.
#pragma once

#include "cpu/executor.h"

namespace bigru {

// Feeds each row its tokens but the last `spared`. rows[0] is row number `first` of `tokens`.
void feed(Executor& executor, std::span<Row> rows, Index first, const Ragged<Index>& tokens,
          Index spared = 0);

// Feeds tokens [rows], and writes scores [rows, vocabulary].
void step(Executor& executor, std::span<Row> rows, const Index* tokens, float* scores);

// Writes one log-probability for each of `targets.data`.
void score(Executor& executor, std::span<Row> rows, const Ragged<Index>& tokens, const Ragged<Index>& targets,
           float* logprobs);

// What one call drew for one row.
struct Output {
  std::vector<Index> tokens;
  std::vector<float> logprobs;
  std::vector<float> attention;  // [tokens, attention_width]
  Index attention_width = 0;
  Index kept = 0;
  Finish finish = Finish::Running;
};

class Decoding {
 public:
  // rows[0] is row number `first` of the request, which has been validated. Both must outlive this.
  Decoding(const Program& program, const Request& request, std::span<Row> rows, Index first);

  // Draws up to `steps` tokens for each running row, into one empty Output for each row.
  void run(Executor& executor, Index steps, std::span<Output> outputs);

 private:
  struct Cursor {
    Rules rules;
    Finish finish = Finish::Running;
    bool begun = false;
    Index left = 0;  // draws in this call
    // Of the last draw:
    Draw draw;
    float logprob = 0;
    Index rescored = 0;
  };

  Cursor& cursor(const Row* row) { return cursors_[row - rows_.data()]; }
  void begin(Executor& executor, std::span<Output> outputs);
  void draw_step(Executor& executor, std::span<Output> outputs);
  int screening_planes(Executor& executor);
  void draw_from(Executor& executor, Sampler& sampler, Cursor& cursor, const float* source,
                 const float* ranking);
  void record(Executor& executor, Row& row, Output& output);

  const Request& request_;
  std::span<Row> rows_;
  Index first_;
  std::vector<Cursor> cursors_;
  std::vector<Row*> live_;
  std::span<Sampler> samplers_;
};

// Prefills and decodes the batch to its end, a chunk at a time.
std::vector<Output> generate(Executor& executor, Batch batch, const Request& request,
                             std::vector<RowFault>& faults);

// The sampler alone, on logits [rows, vocabulary].
std::vector<Draw> sample(const Kernels& kernels, ThreadPool& pool, const float* logits, Index rows,
                         Index vocabulary, const Request& request);

}  // namespace bigru
