// One vector type over the instruction set that this file is compiled for.
// Everything has internal linkage and avoids the standard library's inline functions: the linker could
// otherwise hand an AVX-512 copy of one to code that must run anywhere.
#pragma once

#include "cpu/kernels/kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The kernels need x86-64 or AArch64."
#endif

#define BIGRU_INLINE inline __attribute__((always_inline))
#define BIGRU_UNROLL _Pragma("GCC unroll 16")
#define BIGRU_UNROLL_TWICE _Pragma("GCC unroll 2")

namespace bigru {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 4;
#elif defined(__SSE2__)
constexpr int kLanes = 4, kTileRows = 3;
#else
constexpr int kLanes = 4, kTileRows = 6;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(4 * kLanes)));

constexpr unsigned kAllLanes = (1u << kLanes) - 1;
constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");

template <class T>
BIGRU_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;  // a, if either is NaN
}

template <class T>
BIGRU_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

// The same in one instruction, which GCC does not find by itself.
#if defined(__AVX512F__)
BIGRU_INLINE Vec lesser(Vec a, Vec b) { return _mm512_min_ps(b, a); }
BIGRU_INLINE Vec greater(Vec a, Vec b) { return _mm512_max_ps(b, a); }
#elif defined(__AVX2__)
BIGRU_INLINE Vec lesser(Vec a, Vec b) { return _mm256_min_ps(b, a); }
BIGRU_INLINE Vec greater(Vec a, Vec b) { return _mm256_max_ps(b, a); }
#endif

// NaN if either is.
BIGRU_INLINE Vec maximum(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_mask_max_ps(b, _mm512_cmp_ps_mask(b, b, _CMP_ORD_Q), b, a);
#else
  return b != b ? b : greater(a, b);
#endif
}

BIGRU_INLINE Vec splat(float x) { return x - Vec{}; }

template <class T = Vec>
BIGRU_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

// Not by memcpy, which may alias anything, so that every size and pointer would be loaded again after it.
BIGRU_INLINE void store(float* to, Vec value) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = value;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
BIGRU_INLINE Ints first_lanes(Index n) { return Ints{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(n); }
#endif

// The first n lanes (n > 0, and it may exceed the vector), with `rest` in the others.
BIGRU_INLINE Vec load_first(const float* from, Index n, float rest = 0) {
  if (n >= kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_mask_loadu_ps(splat(rest), static_cast<__mmask16>((1u << n) - 1), from);
#elif defined(__AVX2__)
  return first_lanes(n) ? Vec(_mm256_maskload_ps(from, __m256i(first_lanes(n)))) : splat(rest);
#else
  return Vec{from[0], n > 1 ? from[1] : rest, n > 2 ? from[2] : rest, rest};
#endif
}

BIGRU_INLINE void store_first(float* to, Index n, Vec value) {
  if (n >= kLanes) return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << n) - 1), value);
#else
  for (int i = 0; i < n; ++i) to[i] = value[i];
#endif
}

// Calls body(start, lanes left) for each vector of n values. Whole vectors get a constant, so they test
// nothing.
template <class Body>
BIGRU_INLINE void each_vector(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Index{kLanes});
  if (i < n) body(i, n - i);
}

// a * b + c. The build turns contraction off, so these two decide every rounding.
BIGRU_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

BIGRU_INLINE float mul_add(float a, float b, float c) {
#if defined(__AVX2__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

BIGRU_INLINE Vec magnitude(Vec x) { return Vec(Words(x) & 0x7fffffffu); }

// Bit i is set where a[i] <= b[i].
BIGRU_INLINE unsigned lanes_at_most(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
#elif defined(__AVX2__)
  return static_cast<unsigned>(_mm256_movemask_ps(Vec(a <= b)));
#elif defined(__SSE2__)
  return static_cast<unsigned>(_mm_movemask_ps(Vec(a <= b)));
#else
  return vaddvq_u32(Words(a <= b) & Words{1, 2, 4, 8});
#endif
}

BIGRU_INLINE bool any_nan(Vec x) { return lanes_at_most(x, x) != kAllLanes; }

// The two halves of x added together, in float64.
BIGRU_INLINE Doubles widen(Vec x) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(_mm512_castps512_ps256(x)) + _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm256_castps256_ps128(x)) + _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
#elif defined(__SSE2__)
  return _mm_cvtps_pd(x) + _mm_cvtps_pd(_mm_movehl_ps(x, x));
#else
  return vcvt_f64_f32(vget_low_f32(x)) + vcvt_high_f64_f32(x);
#endif
}

// columns[j][lane] = rows[lane][start + j]
BIGRU_INLINE void load_transposed(const float* const* rows, Index start, Vec (&columns)[4]) {
  // `quads` reads every fourth row; the other two interleave within each group of four lanes.
#if defined(__AVX512F__)
  const auto quads = [&](int r) {
    const auto pair = [&](int i) { return _mm256_loadu2_m128(rows[i + 4] + start, rows[i] + start); };
    return _mm512_insertf32x8(_mm512_castps256_ps512(pair(r)), pair(r + 8), 1);
  };
  const auto low = [](Vec a, Vec b) -> Vec { return _mm512_unpacklo_ps(a, b); };
  const auto high = [](Vec a, Vec b) -> Vec { return _mm512_unpackhi_ps(a, b); };
#elif defined(__AVX2__)
  const auto quads = [&](int r) { return _mm256_loadu2_m128(rows[r + 4] + start, rows[r] + start); };
  const auto low = [](Vec a, Vec b) -> Vec { return _mm256_unpacklo_ps(a, b); };
  const auto high = [](Vec a, Vec b) -> Vec { return _mm256_unpackhi_ps(a, b); };
#else
  const auto quads = [&](int r) { return load(rows[r] + start); };
  const auto low = [](Vec a, Vec b) { return Vec{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Vec a, Vec b) { return Vec{a[2], b[2], a[3], b[3]}; };
#endif
  const Vec a = quads(0), b = quads(1), c = quads(2), d = quads(3);
  columns[0] = low(low(a, c), low(b, d));
  columns[1] = high(low(a, c), low(b, d));
  columns[2] = low(high(a, c), high(b, d));
  columns[3] = high(high(a, c), high(b, d));
}

// Combines the lanes as a tree.
template <class V, class Combine>
BIGRU_INLINE auto fold(V x, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(x[0])) {
    return combine(x[0], x[1]);
  } else {
    typedef decltype(x[0] + x[0]) Half __attribute__((vector_size(sizeof(V) / 2)));
    Half halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

template <class V>
BIGRU_INLINE auto total(V x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}

BIGRU_INLINE float highest(Vec x) {
  return fold(x, [](auto a, auto b) { return greater(a, b); });
}

BIGRU_INLINE float lowest(Vec x) {
  return fold(x, [](auto a, auto b) { return lesser(a, b); });
}

}  // namespace
}  // namespace bigru
