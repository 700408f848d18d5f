// One row of a decoder: its memory in the executor, its history, and the rules that it now decodes by.
#pragma once

#include "cpu/executor.h"
#include "session/rules.h"

namespace bigru {

// What a sequence has drawn since its owner last took it.
struct Output {
  std::vector<Index> tokens = {};
  std::vector<float> logprobs = {};
  std::vector<float> attention = {};  // [tokens, attention_width]
  Index attention_width = 0;
  Index kept = 0;  // by the filters, at the last draw
  Finish finish = Finish::Length;
};

struct Sequence {
  Row row;
  History history;
  Rules rules;
  Output output;

  bool is_decoding() const { return row.alive() && output.finish == Finish::Running; }

  // Becomes an independent copy, which is not decoding.
  void fork(const Sequence& other);
  // Adds the prompt of row `number` of a validated request, and takes that row's settings.
  void begin(const Request& request, Index number, Index vocabulary);
  // Adds a token that was drawn, and finishes if the rules say so.
  void accept(Index token);
  Output take_output();

  // Makes the next unfed token the input of a step, after which `advance` counts it as fed.
  void load_token() { row.input()[0] = static_cast<float>(history.next_unfed()); }
  void advance() {
    row.advance();
    --history.unfed;
  }
};

// Throws std::invalid_argument unless the program can decode this request for that many rows.
void check_request(const Program& program, const Request& request, Index rows);

// Runs the start for each sequence, on the batches' rows in order.
void prefill(Executor& executor, std::span<Sequence* const> sequences, std::span<Batch> batches);
// Hands the sequences' memory on to a later prefill.
void recycle(Workspace& workspace, std::span<Sequence> sequences);

}  // namespace bigru
