// Rounding activations to bytes, and multiplying bytes. AVX2 has its own way, in int8_avx2.h.
#pragma once

#include "cpu/kernels/factor.h"

namespace bigru {
namespace {

#if defined(__AVX512VNNI__)
constexpr int kInt8Offset = 128, kInt8Rows = 8;  // the instruction wants one side unsigned
#elif defined(__ARM_FEATURE_DOTPROD) || defined(__AVX512F__)
constexpr int kInt8Offset = 0, kInt8Rows = 6;
#else
constexpr int kInt8Offset = 0, kInt8Rows = 3;
#endif

// Adds to each lane the products of its four bytes of w and x. Never saturates.
BIGRU_INLINE Words dot_bytes(Words sum, Words w, Words x) {
#if defined(__AVX512VNNI__)
  // As an intrinsic, GCC 12 copies every sum to another register and back on each turn of the loop.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
#elif defined(__SSE2__)
  using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
  const auto dot_high_bytes = [](Words a, Words b) {
#if defined(__AVX512F__)
    return Words(_mm512_madd_epi16(__m512i(Shorts(a) >> 8), __m512i(Shorts(b) >> 8)));
#else
    return Words(_mm_madd_epi16(__m128i(Shorts(a) >> 8), __m128i(Shorts(b) >> 8)));
#endif
  };
  return sum + dot_high_bytes(w, x) + dot_high_bytes(w << 8, x << 8);
#elif defined(__ARM_FEATURE_DOTPROD)
  return Words(vdotq_s32(int32x4_t(sum), int8x16_t(w), int8x16_t(x)));
#else
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(w)), vget_low_s8(int8x16_t(x)));
  return Words(vpadalq_s16(int32x4_t(sum), vpaddq_s16(low, vmull_high_s8(int8x16_t(w), int8x16_t(x)))));
#endif
}

// One turn of a tile's loop takes this many groups of weights, and bytes of each row.
constexpr int kTurnGroups = 1, kTurnBytes = 4;

// Adds one turn of one panel to sum[row][column to column + 2]. The rows' bytes start at x[row] + at.
template <int Rows, int Columns>
BIGRU_INLINE void add_turn(const std::uint32_t* words, const char* const* x, Index at,
                           Words (&sum)[Rows][Columns], int column) {
  const Words w[3] = {load<Words>(words), load<Words>(words + kLanes), load<Words>(words + 2 * kLanes)};
  BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
    const Words four = Words{} + load<std::uint32_t>(x[r] + at);
    BIGRU_UNROLL for (int c = 0; c < 3; ++c) sum[r][column + c] = dot_bytes(sum[r][column + c], w[c], four);
  }
}

// Rounds x to bytes, padded to a whole vector. What is left over goes to `residual` unless that is null.
inline Factor quantize(const float* x, Index n, std::int8_t* bytes, float* residual) {
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  const Extent extent(x, n);
  const float scale = extent.usable() ? extent.peak / 127 : 0,
              inverse = extent.usable() ? 127 / extent.peak : 0;
  Words sums{};
  each_vector(n, [&](Index i, Index left) {
    const Vec value = extent.finite ? load_first(x + i, left) : Vec{};
    const Vec rounded = (value * inverse + kRounder) - kRounder;
    const Ints whole = __builtin_convertvector(rounded, Ints);
    const Bytes narrow = __builtin_convertvector(whole, Bytes);
    __builtin_memcpy(bytes + i, &narrow, sizeof narrow);
    sums += Words(whole);
    if (residual) store_first(residual + i, left, mul_add(rounded, splat(-scale), value));
  });
  return {bytes, extent.finite ? scale : kNan, kInt8Offset * total(sums)};
}

}  // namespace
}  // namespace bigru
