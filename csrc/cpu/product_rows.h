// The rows of one product. They are listed as evenly spaced runs, and each thread spells out its own: a list
// of them all would take longer to pass between the cores than a shallow product takes.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru {

class ProductRows {
 public:
  struct Strides {
    Index x = 0, addend = 0, out = 0;
  };

  Index count() const { return runs_.empty() ? 0 : runs_.back().last; }
  Index bytes() const { return static_cast<Index>(runs_.capacity() * sizeof(Run)); }

  void clear() { runs_.clear(); }
  void add(const ProductRow& row) { add(row, 1, {}); }
  void add(const ProductRow& first, Index rows, Strides strides) {
    runs_.push_back({first, strides, count(), count() + rows});
  }

  // Writes the rows [begin, end).
  void list(Index begin, Index end, ProductRow* rows) const {
    for (auto run = std::ranges::upper_bound(runs_, begin, {}, &Run::last); begin < end; ++run) {
      for (const Index stop = std::min(end, run->last); begin < stop; ++begin, ++rows) {
        const Index i = begin - run->first;
        *rows = run->row;
        rows->x += i * run->strides.x;
        rows->addend += i * run->strides.addend;
        rows->out += i * run->strides.out;
      }
    }
  }

  ProductRow operator[](Index i) const {
    ProductRow row;
    list(i, i + 1, &row);
    return row;
  }

 private:
  struct Run {
    ProductRow row;
    Strides strides;
    Index first, last;
  };

  std::vector<Run> runs_;
};

}  // namespace bigru
