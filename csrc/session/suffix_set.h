// Finds which of many short lists a longer one ends with, in time that hardly grows with their number.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru {

class SuffixSet {
 public:
  struct Entry {
    std::vector<Index> reversed;
    Index value;
  };

  SuffixSet() = default;
  explicit SuffixSet(std::vector<Entry> entries) : entries_(std::move(entries)) {
    std::ranges::sort(entries_, {}, &Entry::reversed);
    for (const Entry& entry : entries_) longest_ = std::max(longest_, std::ssize(entry.reversed));
  }

  bool empty() const { return entries_.empty(); }
  Index longest() const { return longest_; }

  // Calls found(value) for each suffix of a list whose k-th item from the end is from_end(k).
  template <class FromEnd, class Found>
  void match(Index length, FromEnd from_end, Found found) const {
    std::ranges::subrange candidates(entries_);
    for (Index depth = 0;; ++depth) {
      // The shortest sort first.
      for (; !candidates.empty() && std::ssize(candidates.front().reversed) == depth; candidates.advance(1))
        found(candidates.front().value);
      if (candidates.empty() || depth == length) return;
      candidates = std::ranges::equal_range(candidates, Index{from_end(depth)}, {},
                                            [&](const Entry& entry) { return entry.reversed[depth]; });
    }
  }

  template <class FromEnd>
  bool matches(Index length, FromEnd from_end) const {
    bool any = false;
    match(length, from_end, [&](Index) { any = true; });
    return any;
  }

 private:
  std::vector<Entry> entries_;
  Index longest_ = 0;
};

}  // namespace bigru
