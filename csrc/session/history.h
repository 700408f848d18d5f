// What one sequence has been given and has drawn. `History` in `bigru_rt/_backends/interface.py` is the same.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru {

enum class Finish : std::uint8_t { Running, Eos, Stop, Length, Fault };

struct Seen {
  Index token, in_prompt, in_output;
};

// A copy takes constant time, and may go to another thread.
class History {
 public:
  // At least this many of the latest tokens are always known.
  static constexpr Index kRecentTokens = 256;

  History() = default;
  // A saved history. `counts` covers all that it has seen.
  History(std::span<const Index> tokens, std::vector<Seen> counts);

  // The latest tokens, or all of them if `is_whole`. The last `unfed` wait for the model.
  std::span<const Index> tokens() const { return {block_ ? block_->tokens.get() : nullptr, size_}; }
  Index next_unfed() const { return tokens().last(unfed).front(); }
  // How many of the last tokens were drawn, not given.
  Index recent_outputs() const { return std::min(position - prompted_at, Index(size_)); }
  // How often each token has occurred, by token.
  std::vector<Seen> counts() const;

  // A BOS that opens the sequence is not counted.
  void add_prompt(std::span<const Index> tokens, Index bos_id);
  void add_output(Index token);

  Index unfed = 0;
  Index position = 0;               // the number of tokens drawn
  Index prompted_at = 0;            // the position when it was last given tokens
  Finish finish = Finish::Running;  // Eos or Stop until it is given more
  bool is_whole = true;
  bool rule_needs_all = false, caller_needs_all = false;

 private:
  // Copies share a block. Each sees its first `size_` tokens, and the first to claim the rest may append.
  struct Block {
    std::atomic<std::size_t> claimed;
    std::size_t capacity;
    std::unique_ptr<Index[]> tokens;
  };

  void append(std::span<const Index> more);
  void move_to_new_block(std::size_t room);
  void count_all();

  std::shared_ptr<Block> block_;
  std::size_t size_ = 0;
  // The tokens after the first `counted_` are not in the counts yet: some of a prompt, then some output.
  std::shared_ptr<const std::vector<Seen>> counts_;
  std::size_t counted_ = 0;
};

}  // namespace bigru
