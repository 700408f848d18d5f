// Steps a changing set of sequences and beam searches as one batch. Each has its own rules, and gets the
// same bits as it would alone.
#pragma once

#include "session/beam.h"

namespace bigru {

// A prompt gets this far each step, so that a long one neither crawls nor stalls the others.
constexpr Index kPromptTokensAStep = 8;

// It owns nothing. What has finished or faulted leaves by itself; anything else must be removed before it
// goes.
class Scheduler {
 public:
  // Each is added once it has begun. Sequences that are added together draw in step: none before all have
  // been fed their prompts.
  void add(std::span<Sequence> sequences);
  void add(BeamSearch& search);
  void remove(std::span<Sequence> sequences);
  void remove(const BeamSearch& search) { std::erase(searches_, &search); }
  void clear() {
    groups_.clear();
    searches_.clear();
  }
  bool idle() const { return groups_.empty() && searches_.empty(); }

  // Feeds each prompt up to `prompt_tokens` further, and draws a token for all that are through theirs.
  void step(Executor& executor, Index prompt_tokens);
  // Only the first half of that. Returns whether it fed any.
  bool feed_prompts(Executor& executor, Index most);

 private:
  struct Drawn {
    Draw draw;
    float logprob = 0;
    Index rescored = 0;
  };
  using Sequences = std::span<Sequence* const>;

  void draw_tokens(Executor& executor);
  void draw(Executor& executor, Sequences sequences, int planes);
  void extend_beams(Executor& executor);
  void run_step(Executor& executor, Sequences sequences, unsigned roles);

  std::vector<std::span<Sequence>> groups_;
  std::vector<BeamSearch*> searches_;
  // Scratch of one step:
  std::vector<Sequence*> picked_, screened_;
  std::vector<Row*> rows_;
  std::vector<Drawn> drawn_;
};

// Calls work(chunk) on runs of at most kChunkRows.
template <class T, class Work>
void in_chunks(std::span<T> items, Work work) {
  for (Index first = 0; first < std::ssize(items); first += kChunkRows)
    work(items.subspan(first, std::min(kChunkRows, std::ssize(items) - first)));
}

}  // namespace bigru
