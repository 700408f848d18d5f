// How the operations with weights count their work and share it between threads.
#pragma once

#include <atomic>

#include "cpu/engine.h"
#include "cpu/thread_pool.h"

namespace bigru {

// A product this long is worth share_evenly().
constexpr Index kLongProduct = 1 << 21;

// A lone row waits for the weights; further ones reuse them, and cost about a third as much.
constexpr Index work_of(Index rows, Index weights) { return weights * (rows + 2) / 3; }

inline Index weight_count(const Matrix& m, const Kernels& kernels) {
  return (3 * m.panels - m.padding) * kernels.lanes * (m.depth + 1);
}

inline Index byte_count(const Matrix& m, const Kernels& kernels) {
  return m.panels * 3 * kernels.lanes * m.groups * Index{sizeof(std::uint32_t)};
}

// Calls body(slice, begin, end) on ranges that cover [0, count). Long work waits for its slowest core, so
// each thread takes most of its share at once and the rest one by one: first its own, then what the others
// have not reached.
template <class Body>
void share_evenly(ThreadPool& pool, int slices, Index work, Index count, const Body& body) {
  std::atomic<Index> taken[kMaxThreads] = {};
  pool.run(slices, work, [&](int slice) {
    for (int turn = 0; turn < slices; ++turn) {
      const int owner = (slice + turn) % slices;
      const Index first = count * owner / slices, last = count * (owner + 1) / slices;
      const Index tail = last - (last - first) / 3;
      if (turn == 0) body(slice, first, tail);
      for (Index i; (i = tail + taken[owner].fetch_add(1, std::memory_order_relaxed)) < last;)
        body(slice, i, i + 1);
    }
  });
}

// Faults the row if one of its indices misses the table.
inline GateTable gate_table(const Instruction& instruction, const Resolved& resolved, Row& row) {
  if (!is_tabled(instruction)) return {};
  const View &index = resolved.views[1], &table = resolved.views.back();
  for (Index i = 0; i < index.vectors; ++i)
    if (!row.in_range(row.at(index)[index.vector(i)], table.vectors)) break;
  return {row.at(table), table.strides[0], table.vectors};
}

}  // namespace bigru
