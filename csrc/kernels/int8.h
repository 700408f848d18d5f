// Rounding activations to bytes, and multiplying bytes.
#pragma once

#include "kernels/vector_math.h"

namespace bigru {
namespace {

#if defined(__AVX512VNNI__)
constexpr int kInt8Offset = 128, kInt8Rows = 8;  // the instruction wants one side unsigned
#elif defined(__ARM_FEATURE_DOTPROD) || defined(__AVX512F__)
constexpr int kInt8Offset = 0, kInt8Rows = 6;
#else
constexpr int kInt8Offset = 0, kInt8Rows = 3;
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
// AVX2 multiplies unsigned by signed bytes, and saturates a pair of products at 2^15. So an activation is
// held as its size and a mask of its sign, which flips the weight's bits. A pair is then at most
// 2 * 127 * 128. Flipping gives -w - 1, but unlike a negation it leaves the multipliers free. A Factor's
// `excess` takes back the 1.
constexpr int kInt8Words = 2;

struct FourBytes {
  Words sizes, signs;
};

BIGRU_INLINE FourBytes spread_bytes(const char* x) {
  return {Words{} + load<std::uint32_t>(x), Words{} + load<std::uint32_t>(x + 4)};
}

BIGRU_INLINE void store_bytes(std::int8_t* to, Ints x) {
  const __m256i shorts = _mm256_packs_epi32(_mm256_abs_epi32(__m256i(x)), __m256i(x >> 31));
  const __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(shorts, shorts), 0b1000);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(bytes));
}

BIGRU_INLINE Words excess_of(Ints x) { return Words(x & (x >> 31)); }
#else
constexpr int kInt8Words = 1;  // that four activations take

using FourBytes = Words;

BIGRU_INLINE FourBytes spread_bytes(const char* x) { return Words{} + load<std::uint32_t>(x); }

BIGRU_INLINE void store_bytes(std::int8_t* to, Ints x) {
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(x, Bytes);
  __builtin_memcpy(to, &bytes, sizeof bytes);
}

BIGRU_INLINE Words excess_of(Ints x) { return kInt8Offset * Words(x); }
#endif

// Adds to each lane the products of its four bytes of w and x, which lie in [-127, 127], and their excess.
// Never saturates.
BIGRU_INLINE Words dot_bytes(Words sum, Words w, FourBytes x) {
#if defined(__AVX512VNNI__)
  // As an intrinsic, GCC 12 copies every sum to another register and back on each turn of the loop.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
#elif defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(x.sizes), __m256i(w ^ x.signs));
  sum += Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sum));  // or GCC starts all of a tile's products first, and spills them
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

// One line as a tile reads it: floats, or bytes that stand for `scale` times as much.
struct Factor {
  const void* data;
  float scale;
  std::uint32_t excess;  // what dot_bytes adds to every sum, beyond the products
};

// Rounds x to bytes, padded to a whole vector. What is left over goes to `residual` unless that is null.
inline Factor quantize(const float* x, Index n, std::int8_t* bytes, float* residual) {
  Vec peaks{}, poison{};
  each_vector(n, [&](Index i, Index left) {
    const Vec value = load_first(x + i, left);
    peaks = greater(peaks, magnitude(value));
    poison += value * 0.0f;
  });
  const float peak = highest(peaks);
  const bool finite = !any_nan(poison), usable = finite && peak > 1e-30f;
  const float scale = usable ? peak / 127 : 0, inverse = usable ? 127 / peak : 0;
  Words excess{};
  each_vector(n, [&](Index i, Index left) {
    const Vec value = finite ? load_first(x + i, left) : Vec{};
    const Vec rounded = (value * inverse + kRounder) - kRounder;
    const Ints whole = __builtin_convertvector(rounded, Ints);
    store_bytes(bytes + kInt8Words * i, whole);
    excess += excess_of(whole);
    if (residual) store_first(residual + i, left, mul_add(rounded, splat(-scale), value));
  });
  return {bytes, finite ? scale : kNan, total(excess)};
}

}  // namespace
}  // namespace bigru
