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

constexpr int kRescoredRows = 16;

// Rescores up to kRows rows, each in a lane of its own. Meanwhile it fetches the rows that come next, one
// after another: they are scattered, and each would otherwise be waited for.
template <int kRows, bool kRounds>
BIGRU_INLINE void rescore_together(const float* weight, Index depth, const float* x, const std::int32_t* ids,
                                   Index count, float* sums) {
  constexpr int kChains = kRows / kLanes;
  const auto row_of = [&](Index i) { return weight + ids[lesser(i, count - 1)] * depth; };
  const auto as_layer = [](Vec w) { return kRounds ? nearest_bfloat16(w) : w; };
  const float* row[kRows];
  for (int r = 0; r < kRows; ++r) row[r] = row_of(r);
  Vec sum[kChains] = {};
  Index k = 0, coming = kRows, fetched = 0;
  for (const float* next = row_of(coming); k + 4 <= depth; k += 4) {
    if (coming < count) {
      BIGRU_UNROLL for (int i = 0; i < 4 * kRows; i += 16) __builtin_prefetch(next + fetched + i);
      if ((fetched += 4 * kRows) >= depth) fetched = 0, next = row_of(++coming);
    }
    BIGRU_UNROLL for (int c = 0; c < kChains; ++c) {
      Vec columns[4];
      load_transposed(row + c * kLanes, k, columns);
      BIGRU_UNROLL for (int j = 0; j < 4; ++j) sum[c] =
          mul_add(as_layer(columns[j]), splat(x[k + j]), sum[c]);
    }
  }
  float chains[kRows];
  BIGRU_UNROLL for (int c = 0; c < kChains; ++c) store(chains + c * kLanes, sum[c]);
  for (int r = 0; r < lesser<Index>(kRows, count); ++r) {
    for (Index j = k; j < depth; ++j) chains[r] = mul_add(as_layer(splat(row[r][j]))[0], x[j], chains[r]);
    sums[r] = chains[r];
  }
}

template <bool kRounds>
void rescore_all(const float* weight, Index depth, const float* x, const std::int32_t* ids, Index count,
                 float* sums) {
  for (Index r = 0; r < lesser<Index>(kRescoredRows, count); ++r)
    for (Index k = 0; k < depth; k += 16) __builtin_prefetch(weight + ids[r] * depth + k);
  Index first = 0;
  for (; count - first > kLanes; first += kRescoredRows)
    rescore_together<kRescoredRows, kRounds>(weight, depth, x, ids + first, count - first, sums + first);
  if (first < count)
    rescore_together<kLanes, kRounds>(weight, depth, x, ids + first, count - first, sums + first);
}

void rescore(const float* weight, Index depth, bool as_bfloat16, const float* x, const std::int32_t* ids,
             Index count, float* sums) {
  (as_bfloat16 ? rescore_all<true> : rescore_all<false>)(weight, depth, x, ids, count, sums);
}

}  // namespace
}  // namespace bigru
