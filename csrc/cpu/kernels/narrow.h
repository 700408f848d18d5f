// Products with so few outputs that a tile would leave most of its lanes idle. Here the lanes run along the
// inputs, and are added in pairs at the end.
#pragma once

#include "cpu/kernels/dots.h"
#include "cpu/kernels/tiles.h"

namespace bigru {
namespace {

constexpr Index kNarrowDepth = 1024;

// `run` inputs at a time lie side by side.
BIGRU_INLINE bool is_narrow(const Matrix& m, Index run) {
  return m.format == Format::Float32 && m.width <= kLanes / 4 && run >= kLanes && m.depth <= kNarrowDepth;
}

template <int kWidth>
__attribute__((noinline)) void narrow_products(const Matrix& m, const Factor* rows, Index count,
                                               const Index* offsets, Index run, Vec* out) {
  constexpr int kRows = kLanes / kWidth;
  alignas(64) float weights[kWidth][kNarrowDepth];
  for (Index k = 0; k < m.depth; ++k) {
    BIGRU_UNROLL for (int c = 0; c < kWidth; ++c) weights[c][k] = load<float>(m.words + k * kPanel + c);
  }
  for (Index first = 0; first < count; first += kRows) {
    const float* x[kRows];
    BIGRU_UNROLL for (int r = 0; r < kRows; ++r) x[r] =
        static_cast<const float*>(rows[lesser(first + r, count - 1)].data);
    Vec sums[kLanes] = {};
    for (Index start = 0; start < m.depth; start += run) {
      const Index offset = offsets ? offsets[start] : start;
      each_vector(run, [&](Index k, Index left) __attribute__((always_inline)) {
        BIGRU_UNROLL for (int i = 0; i < kLanes; ++i) {
          const Vec weight = load_first(weights[i % kWidth] + start + k, left);
          sums[i] = mul_add(weight, load_first(x[i / kWidth] + offset + k, left), sums[i]);
        }
      });
    }
    const Vec totals = merge<kLanes>(sums);
    BIGRU_UNROLL for (int r = 0; r < kRows; ++r) {
      Vec own{};
      BIGRU_UNROLL for (int c = 0; c < kWidth; ++c) own[c] = totals[r * kWidth + c];
      if (first + r < count) out[3 * (first + r)] = own;
    }
  }
}

// Row r's sums go to out[3 * r], as those of a panel do.
inline void multiply_narrow(const Matrix& m, const Factor* rows, Index count, const Index* offsets, Index run,
                            Vec* out) {
  if (m.width == 1) return narrow_products<1>(m, rows, count, offsets, run, out);
  if (m.width == 2) return narrow_products<2>(m, rows, count, offsets, run, out);
  narrow_products<4>(m, rows, count, offsets, run, out);
}

}  // namespace
}  // namespace bigru
