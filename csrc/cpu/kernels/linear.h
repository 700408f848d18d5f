// The linear layer.
#pragma once

#include "cpu/kernels/narrow.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/vectors.h"

namespace bigru {
namespace {

BIGRU_INLINE Vec activate(Function activation, Vec x) {
  if (activation == Function::Copy) return x;
  return activation == Function::Relu ? relu(x) : activation == Function::Tanh ? tanh(x) : sigmoid(x);
}

// Calls body(activate), so that its loops need not ask which of the two cheap activations they have.
template <class Body>
BIGRU_INLINE void with_activation(Function activation, Body body) {
  if (activation == Function::Copy) return body([](Vec x) { return x; });
  if (activation == Function::Relu) return body([](Vec x) { return relu(x); });
  body([=](Vec x) __attribute__((always_inline)) { return activate(activation, x); });
}

// Dozens of rows are more streams than the processor's own prefetcher follows, and their results may lie in
// another core's cache. The product hides the wait.
BIGRU_INLINE void fetch_results(const Patch& patch, Index panel, Index width) {
  for (Index i = panel * kPanel, end = lesser(i + kPanel, width); i < end; i += 16)
    for (Index r = 0; r < patch.count; ++r) __builtin_prefetch(patch.rows[r].out + i, 1);
}

// Stores value(row, vector, column, addend) for each vector of these panels of a linear layer.
template <class Value>
BIGRU_INLINE void finish_panels(const Patch& patch, Index panel, Index panels, Index width, Value value) {
  const Index start = panel * kPanel, columns = lesser<Index>(panels * kPanel, width - start);
  const ProductRow* rows = patch.rows;
  for (Index r = 0, count = patch.count; r < count; ++r) {
    const float* addend = rows[r].addend + start;
    float* out = rows[r].out + start;
    const auto finish = [&](Index i, Index left) __attribute__((always_inline)) {
      store_first(out + i, left, value(r, i / kLanes, start + i, load_first(addend + i, left)));
    };
    if (columns == kPanel) {
      BIGRU_UNROLL for (int i = 0; i < kPanel; i += kLanes) finish(i, kLanes);
    } else {
      each_vector(columns, finish);
    }
  }
}

inline void linear_by_dots(const Matrix& weight, Function activation, const Patch& patch) {
  const Index last = lesser(patch.last * kPanel, weight.width);
  const auto finish = [&](Index r, Index start, Vec sums) {
    const Vec addend = load_first(patch.rows[r].addend + start, last - start);
    store_first(patch.rows[r].out + start, last - start, activate(activation, sums + addend));
  };
  with_weight_type(weight, [&](auto type) {
    each_dot<decltype(type)>(
        weight, patch.rows, patch.count, patch.first * kPanel, last, [](Index i) { return i; }, finish);
  });
}

// Each panel meets all the rows while it is in the cache.
void linear(const Matrix& weight, Function activation, const Patch& patch) {
  if (weight.format >= Format::RowMajor) return linear_by_dots(weight, activation, patch);
  Factor x[kMaxPatchRows];
  char* scratch = static_cast<char*>(patch.scratch);
  prepare(weight, patch, &ProductRow::x, scratch, x);
  const Product product(weight, x, patch.count);
  sweep(patch.first, patch.last, product.tile_panels(), patch.backwards, [&](Index panel, Index panels) {
    Vec sums[3 * kMaxPatchRows];
    const Index pitch = 3 * panels;
    for (Index i = 0; i < panels; ++i) fetch_results(patch, panel + i, weight.width);
    if (is_narrow(weight, weight.depth)) {
      multiply_narrow(weight, x, patch.count, nullptr, weight.depth, sums);
    } else {
      product.multiply(panel, panels, {sums, pitch});
    }
    with_activation(activation, [&](auto apply) __attribute__((always_inline)) {
      finish_panels(patch, panel, panels, weight.width,
                    [&sums, pitch, apply](Index r, Index vector, Index, Vec addend)
                        __attribute__((always_inline)) { return apply(sums[r * pitch + vector] + addend); });
    });
  });
}

}  // namespace
}  // namespace bigru
