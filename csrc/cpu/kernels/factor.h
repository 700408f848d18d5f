// The input side of a product, and what the two ways of rounding it to bytes have in common.
#pragma once

#include "cpu/kernels/vector_math.h"

namespace bigru {
namespace {

// One row as a tile reads it: floats, pairs of bfloat16, or bytes that stand for `scale` times as much.
struct Factor {
  const void* data;
  float scale;
  std::uint32_t excess;  // what the weights' offset adds to every sum
};

// How large a row is.
struct Extent {
  Extent(const float* x, Index n) {
    Vec peaks{}, poison{};
    each_vector(n, [&](Index i, Index left) {
      const Vec value = load_first(x + i, left);
      peaks = greater(peaks, magnitude(value));
      poison += value * 0.0f;
    });
    peak = highest(peaks);
    finite = !any_nan(poison);
  }

  // If not, the row is rounded to zeros.
  bool usable() const { return finite && peak > 1e-30f; }

  float peak;
  bool finite;
};

}  // namespace
}  // namespace bigru
