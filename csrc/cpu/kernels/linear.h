// The linear layer.
#pragma once

#include "cpu/kernels/product.h"
#include "cpu/kernels/vectors.h"

namespace bigru {
namespace {

BIGRU_INLINE Vec activate(Function activation, Vec x) {
  if (activation == Function::Copy) return x;
  return activation == Function::Relu ? relu(x) : activation == Function::Tanh ? tanh(x) : sigmoid(x);
}

// Stores value(row, vector, column, addend) for each vector of these panels of a linear layer.
template <class Value>
BIGRU_INLINE void finish_panels(const Patch& patch, Index panel, Index panels, Index width, Value value) {
  const Index start = panel * kPanel, columns = lesser<Index>(panels * kPanel, width - start);
  for (Index r = 0; r < patch.count; ++r) {
    const float* addend = patch.rows[r].addend + start;
    float* out = patch.rows[r].out + start;
    const auto finish = [&](Index vector, Index left) __attribute__((always_inline)) {
      const Index i = vector * kLanes;
      store_first(out + i, left, value(r, vector, start + i, load_first(addend + i, left)));
    };
    if (columns == kPanel) {
      // Dozens of rows are more streams than the processor's own prefetcher follows.
      BIGRU_UNROLL for (int byte = 0; byte < 4 * kPanel; byte += 64)
          __builtin_prefetch(out + kPanel + byte / 4, 1);
      BIGRU_UNROLL for (int vector = 0; vector < 3; ++vector) finish(vector, kLanes);
    } else {
      for (Index vector = 0; vector * kLanes < columns; ++vector) finish(vector, columns - vector * kLanes);
    }
  }
}

// Each panel meets all the rows while it is in the cache.
void linear(const Matrix& weight, Function activation, const Patch& patch) {
  Factor x[kMaxPatchRows];
  char* scratch = static_cast<char*>(patch.scratch);
  prepare(weight, patch, &ProductRow::x, scratch, x);
  const Product product(weight, x, patch.count, vectors_in(weight.width));
  sweep(patch.first, patch.last, product.tile_panels(), patch.backwards, [&](Index panel, Index panels) {
    Vec sums[3 * kMaxPatchRows];
    const Index pitch = 3 * panels;
    product.multiply(panel, panels, {sums, pitch});
    finish_panels(patch, panel, panels, weight.width,
                  [&](Index r, Index vector, Index, Vec addend) __attribute__((always_inline)) {
                    return activate(activation, sums[r * pitch + vector] + addend);
                  });
  });
}

}  // namespace
}  // namespace bigru
