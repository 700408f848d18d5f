// The two halves of exact screening: bounds on every output of a layer, and the exact values of a few.
#pragma once

#include "cpu/kernels/linear.h"

namespace bigru {
namespace {

// At least |x|: the factor covers the roundings of the sum, the term covers squares that underflow.
inline float norm_above(const float* x, Index n) { return __builtin_sqrtf(dot(x, x, n)) * 1.01f + 1e-16f; }

void upper_bounds(const Bounds& bounds, int planes, const Patch& patch) {
  const Matrix& m = bounds.centred;
  Factor x[2 * kMaxPatchRows];
  float size[kMaxPatchRows], lost[kMaxPatchRows], shift[kMaxPatchRows];
  float* residual = static_cast<float*>(patch.scratch);
  std::int8_t* bytes = static_cast<std::int8_t*>(patch.scratch) + (m.depth / 16 + 1) * 64;
  for (Index i = 0; i < patch.count; ++i) {
    for (Index j = 0; j < m.depth; ++j) residual[j] = patch.rows[i].x[j] * bounds.balance[j];
    size[i] = norm_above(residual, m.depth);
    shift[i] = size[i] < 1e15f ? dot(bounds.mean, residual, m.depth) : kNan;
    for (int plane = 0; plane < planes; ++plane, bytes += byte_stride(m.depth))
      x[i * planes + plane] = quantize(residual, m.depth, bytes, residual);
    lost[i] = norm_above(residual, m.depth);
  }
  const Product product(m, x, patch.count * planes);
  const float *norm = bounds.norm, *error = bounds.error;
  sweep(patch.first, patch.last, product.tile_panels(), patch.backwards, [&](Index panel, Index panels) {
    Vec sums[6 * kMaxPatchRows];
    const Index pitch = 3 * panels;
    for (Index i = 0; i < panels; ++i) fetch_results(patch, panel + i, m.width);
    product.multiply(panel, panels, {sums, pitch});
    finish_panels(patch, panel, panels, m.width,
                  [&](Index r, Index vector, Index column, Vec addend) __attribute__((always_inline)) {
                    const Vec* sum = sums + r * planes * pitch + vector;
                    Vec bound = (planes == 1 ? sum[0] : sum[0] + sum[pitch]) + shift[r];
                    bound = mul_add(load(norm + column), splat(lost[r]), bound);
                    return mul_add(load(error + column), splat(size[r]), bound) + addend;
                  });
  });
}

void rescore(const Matrix& weight, const float* x, const std::int32_t* ids, Index count, float* sums) {
  // The rows are scattered. Later ones are fetched while earlier ones are multiplied.
  for (Index i = 0; i < lesser<Index>(16, count); ++i)
    for (Index k = 0; k < weight.groups; k += 16)
      __builtin_prefetch(weight.words + ids[i] * weight.groups + k, 0, 2);
  ProductRow input;
  input.x = x;
  with_weight_type(weight, [&](auto type) {
    each_dot<decltype(type)>(
        weight, &input, 1, 0, count, [&](Index i) { return ids[i]; },
        [&](Index, Index start, Vec values) { store_first(sums + start, count - start, values); });
  });
}

}  // namespace
}  // namespace bigru
