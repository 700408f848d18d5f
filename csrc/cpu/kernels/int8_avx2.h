// What int8.h offers, for AVX2, whose product of bytes gives 16-bit sums of pairs.
// Widening those costs as much as the product. So activations are rounded in sets of eight, each with a step
// so large that its products add up within 16 bits. Widening then happens once a set, and applies its step.
#pragma once

#include "cpu/kernels/factor.h"

namespace bigru {
namespace {

constexpr int kInt8Offset = 128, kInt8Rows = 3;  // the instruction wants one side unsigned

using Shorts = std::uint16_t __attribute__((vector_size(4 * kLanes)));

// Sixteen activations. One set is the first two of each group, and the other the last two.
struct Turn {
  std::uint32_t groups[4];  // bytes in [-64, 64], so that a pair of products does not saturate
  std::uint32_t starts;     // for each set, 16 bits that take back the weights' offset; sums wrap until then
  std::uint32_t steps;      // for each set, a multiple of the row's scale
};

constexpr int kTurnGroups = 4, kTurnBytes = sizeof(Turn);

template <int Rows, int Columns>
BIGRU_INLINE void add_turn(const std::uint32_t* words, const char* const* x, Index at,
                           Words (&sum)[Rows][Columns], int column) {
  const auto spread = [&](int row, std::size_t offset) {
    return __m256i(Words{} + load<std::uint32_t>(x[row] + at + offset));
  };
  Shorts sets[Rows][3];
  BIGRU_UNROLL for (int g = 0; g < kTurnGroups; ++g, words += 3 * kLanes) {
    const __m256i w[3] = {load<__m256i>(words), load<__m256i>(words + kLanes),
                          load<__m256i>(words + 2 * kLanes)};
    BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
      const __m256i four = spread(r, 4 * g);
      BIGRU_UNROLL for (int c = 0; c < 3; ++c) {
        const Shorts before = g ? sets[r][c] : Shorts(spread(r, __builtin_offsetof(Turn, starts)));
        Shorts after = before + Shorts(_mm256_maddubs_epi16(w[c], four));
        asm volatile("" : "+x"(after));  // or GCC starts all of a tile's products first, and spills them
        sets[r][c] = after;
      }
    }
  }
  BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
    const __m256i steps = spread(r, __builtin_offsetof(Turn, steps));
    BIGRU_UNROLL for (int c = 0; c < 3; ++c) {
      sum[r][column + c] += Words(_mm256_madd_epi16(__m256i(sets[r][c]), steps));
      if constexpr (Rows > 1) asm volatile("" : "+m"(sum[r][column + c]));  // the registers are for the sets
    }
  }
}

// Gives each lane what its set's four lanes combine to.
template <class Combine>
BIGRU_INLINE Vec over_sets(Vec x, Combine combine) {
  x = combine(x, Vec(_mm256_permute_ps(x, 0b10110001)));
  return combine(x, Vec(_mm256_permute2f128_ps(x, x, 1)));
}

inline Factor quantize(const float* x, Index n, std::int8_t* bytes, float* residual) {
  const Extent extent(x, n);
  // The largest step, at which the peak becomes 32. Its products with all the sets' sums fit 32 bits.
  const float most =
      static_cast<float>(lesser<Index>(256, (Index{1} << 15) / greater<Index>((n + 15) / 16, 1)));
  const float scale = extent.usable() ? extent.peak / (32 * most) : 0;
  const float inverse = extent.usable() ? 32 * most / extent.peak : 0;
  const auto add = [](Vec a, Vec b) { return a + b; };
  std::int8_t* to = bytes;
  for (Index i = 0; i < n; i += 2 * kLanes, to += sizeof(Turn)) {
    Vec values[2], scaled[2], rounded[2];
    BIGRU_UNROLL for (int half = 0; half < 2; ++half) {
      const Index start = i + half * kLanes;
      values[half] = extent.finite && start < n ? load_first(x + start, n - start) : Vec{};
      scaled[half] = values[half] * inverse;
    }
    // A set's sum fits while its bytes' sizes add up to at most 258. They do if none is above 32, or if
    // they add up to less than 255 before each gains a half in rounding.
    const Vec a = magnitude(scaled[0]), b = magnitude(scaled[1]);
    const Vec peak = over_sets(greater(a, b), [](Vec p, Vec q) { return greater(p, q); });
    const Vec least =
        greater(peak * (1 / 64.0f), lesser(peak * (1 / 32.0f), over_sets(a + b, add) * (1 / 254.9f)));
    const Vec step = lesser(greater(Vec(_mm256_ceil_ps(least)), splat(1)), splat(most)),
              per_step = 1.0f / step;
    BIGRU_UNROLL for (int half = 0; half < 2; ++half) {
      const Index start = i + half * kLanes;
      rounded[half] = mul_add(scaled[half], per_step, splat(kRounder)) - kRounder;
      if (residual && start < n)
        store_first(residual + start, n - start, mul_add(rounded[half] * step, splat(-scale), values[half]));
    }
    const Vec starts = over_sets(rounded[0] + rounded[1], add) * float{-kInt8Offset};

    const __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(rounded[0]), _mm256_cvtps_epi32(rounded[1]));
    const __m128i groups =
        _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm_shuffle_epi32(groups, 0b11011000));
    const __m128i both = _mm_cvtps_epi32(
        _mm_shuffle_ps(_mm256_castps256_ps128(starts), _mm256_castps256_ps128(step), 0b10001000));
    _mm_storeu_si64(to + __builtin_offsetof(Turn, starts),
                    _mm_shuffle_epi8(both, _mm_set1_epi64x(0x0d0c090805040100)));
  }
  return {bytes, extent.finite ? scale : kNan, 0};
}

}  // namespace
}  // namespace bigru
