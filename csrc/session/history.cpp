#include "session/history.h"

#include <algorithm>

namespace bigru {

History::History(std::span<const Index> tokens, std::vector<Seen> counts) {
  append(tokens);
  counted_ = size_;
  std::ranges::sort(counts, {}, &Seen::token);
  counts_ = std::make_shared<const std::vector<Seen>>(std::move(counts));
}

std::vector<Seen> History::counts() const {
  std::vector<Seen> all = counts_ ? *counts_ : std::vector<Seen>();
  const Index earlier = std::ssize(all), first_output = Index(size_) - recent_outputs();
  for (Index i = Index(counted_); i < Index(size_); ++i)
    all.push_back({tokens()[i], i < first_output, i >= first_output});
  std::ranges::sort(all.begin() + earlier, all.end(), {}, &Seen::token);
  std::ranges::inplace_merge(all, all.begin() + earlier, {}, &Seen::token);

  std::vector<Seen> totals;
  for (const Seen& seen : all) {
    if (totals.empty() || totals.back().token != seen.token) totals.push_back({seen.token, 0, 0});
    totals.back().in_prompt += seen.in_prompt;
    totals.back().in_output += seen.in_output;
  }
  return totals;
}

void History::add_prompt(std::span<const Index> more, Index bos_id) {
  if (more.empty()) return;
  if (position > prompted_at) count_all();
  const bool opens_with_bos = size_ == 0 && more.front() == bos_id;
  append(more);
  if (opens_with_bos) counted_ = 1;
  unfed += std::ssize(more);
  prompted_at = position;
  finish = Finish::Running;
}

void History::add_output(Index token) {
  append({&token, 1});
  ++unfed;
  ++position;
}

void History::append(std::span<const Index> more) {
  if (Index(size_) > kRecentTokens && !rule_needs_all && !caller_needs_all) is_whole = false;
  std::size_t tip = size_;
  const bool fits = block_ && size_ + more.size() <= block_->capacity;
  if (!fits || !block_->claimed.compare_exchange_strong(tip, size_ + more.size()))
    move_to_new_block(more.size());
  std::ranges::copy(more, block_->tokens.get() + size_);
  size_ += more.size();
}

// Forgets the old tokens on the way, unless they are needed.
void History::move_to_new_block(std::size_t room) {
  const std::size_t needed = std::max(kRecentTokens, unfed);
  const bool forgets = !is_whole && !caller_needs_all && size_ >= 2 * needed;
  if (forgets) count_all();
  const std::span<const Index> kept = tokens().last(forgets ? needed : size_);
  const std::size_t capacity = 2 * kept.size() + room + 64;
  auto block = std::make_shared<Block>();
  block->claimed = kept.size() + room;
  block->capacity = capacity;
  block->tokens.reset(new Index[capacity]);
  std::ranges::copy(kept, block->tokens.get());
  if (forgets) counted_ = kept.size();
  size_ = kept.size();
  block_ = std::move(block);
}

void History::count_all() {
  counts_ = std::make_shared<const std::vector<Seen>>(counts());
  counted_ = size_;
}

}  // namespace bigru
