// Elementary functions, to a few units in the last place. NaN stays NaN; infinities give the limits.
#pragma once

#include "cpu/kernels/simd.h"

namespace bigru {
namespace {

// Adding this rounds a small float to a whole number, which then sits in the low bits of the sum.
constexpr float kRounder = 12582912.0f;

// With the bias of an exponent added, so that a shift turns the sum into a power of two.
constexpr float kBiasedRounder = kRounder + 127;

// exp(x) = 2^n * (1 + fraction)
struct Exponential {
  Vec shifted_n;  // n + kBiasedRounder
  Vec fraction;

  // 2^n for n in [-126, 127], and infinity for 128.
  BIGRU_INLINE Vec scale() const { return Vec(Words(shifted_n) << 23); }
};

// For r within ln 2 / 2 of zero.
BIGRU_INLINE Vec small_expm1(Vec r) {
  // A minimax fit of (expm1(r) - r) / r^2, which leaves expm1 a relative error of 1.4e-8.
  const Vec square = r * r, low = mul_add(r, splat(0.166665432f), splat(0.499999981f));
  const Vec high =
      mul_add(square, splat(0.00138825101f), mul_add(r, splat(0.00836658034f), splat(0.0416672018f)));
  return mul_add(mul_add(high, square, low), square, r);
}

BIGRU_INLINE Exponential split_exponential(Vec x) {
  const Vec shifted_n = mul_add(x, splat(1.44269504f), splat(kBiasedRounder));
  const Vec n = shifted_n - kBiasedRounder;
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Vec r = mul_add(n, splat(-1.42860682e-6f), mul_add(n, splat(-0.693145751953125f), x));
  return {shifted_n, small_expm1(r)};
}

BIGRU_INLINE Vec exp(Vec x) {
  const Exponential e = split_exponential(lesser(greater(x, splat(-110.0f)), splat(90.0f)));
#if defined(__AVX512F__)
  return _mm512_scalef_ps(e.fraction + 1.0f, e.shifted_n - kBiasedRounder);
#else
  // Two factors, so that overflow and underflow happen in the product and not in the exponent's bits.
  const auto power_of_two = [](Words n) { return Vec((n + 127u) << 23); };
  const Words n = Words(e.shifted_n) - Words(splat(kBiasedRounder)), half = Words(Ints(n) >> 1);
  return (e.fraction + 1.0f) * power_of_two(half) * power_of_two(n - half);
#endif
}

// Beyond the clamps the result is 1, or a denormal number, which counts as 0.
BIGRU_INLINE Vec sigmoid(Vec x) {
  const Exponential e = split_exponential(lesser(greater(-x, splat(-80.0f)), splat(89.0f)));
  return 1.0f / mul_add(e.fraction + 1.0f, e.scale(), splat(1.0f));
}

// Through expm1, which keeps the relative accuracy near zero.
BIGRU_INLINE Vec tanh(Vec x) {
  const Vec size = lesser(magnitude(x), splat(10.0f));
  const Exponential e = split_exponential(size + size);
  const Vec expm1 = mul_add(e.scale(), e.fraction, e.scale() - 1.0f);
  return Vec(Words(expm1 / (expm1 + 2.0f)) | (Words(x) & 0x80000000u));
}

// The next three are for gates, whose activations would otherwise take as long as a small layer's
// product. With fused multiply-adds one part of ln 2 will do, since exp's error counts only where x is small.
BIGRU_INLINE Exponential split_small_exponential(Vec x) {
  const Vec shifted_n = mul_add(x, splat(1.44269504f), splat(kBiasedRounder));
  return {shifted_n, small_expm1(mul_add(shifted_n - kBiasedRounder, splat(-0.693147181f), x))};
}

// 1 / sigmoid(x)
BIGRU_INLINE Vec sigmoid_divisor(Vec x) {
  const Exponential e = split_small_exponential(lesser(greater(-x, splat(-80.0f)), splat(88.0f)));
  return mul_add(e.fraction, e.scale(), e.scale() + 1.0f);
}

// sigmoid(gate) * tanh(x), with one division.
BIGRU_INLINE Vec gated_tanh(Vec gate, Vec x) {
  const Exponential e = split_small_exponential(lesser(greater(x + x, splat(-20.0f)), splat(20.0f)));
  const Vec expm1 = mul_add(e.scale(), e.fraction, e.scale() - 1.0f);
  return expm1 / ((expm1 + 2.0f) * sigmoid_divisor(gate));
}

BIGRU_INLINE Vec expm1(Vec x) {
  const Exponential e = split_exponential(lesser(greater(x, splat(-20.0f)), splat(20.0f)));
  return x > 20.0f ? exp(x) : mul_add(e.scale(), e.fraction, e.scale() - 1.0f);
}

// The coefficients rise in degree.
template <int kCount>
BIGRU_INLINE Vec polynomial(Vec x, const float (&coefficients)[kCount]) {
  Vec sum = splat(coefficients[kCount - 1]);
  BIGRU_UNROLL for (int i = kCount - 2; i >= 0; --i) sum = mul_add(sum, x, splat(coefficients[i]));
  return sum;
}

// x = 2^n * m with m within a factor of sqrt(2) of 1, and log(m) = 2 * atanh((m - 1) / (m + 1)).
BIGRU_INLINE Vec log(Vec x) {
  constexpr std::uint32_t kRootOfHalf = 0x3f3504f3;
  const Ints exponent = Ints(Words(x) - kRootOfHalf) >> 23;
  const Vec n = __builtin_convertvector(exponent, Vec), f = Vec(Words(x) - (Words(exponent) << 23)) - 1.0f;
  const Vec s = f / (f + 2.0f), tail = s * s * polynomial(s * s, {2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f});
  const Vec small = mul_add(n, splat(1.42860682e-6f), mul_add(s, tail - f, f));  // 2 s = f - s f
  const Vec finite = mul_add(n, splat(0.693145751953125f), small);
  const Vec otherwise = x == 0.0f ? splat(-kInfinity) : x < 0.0f ? splat(kNan) : x;
  return (x > 0.0f) & (x < kInfinity) ? finite : otherwise;
}

// The second term makes up for the rounding of 1 + x.
BIGRU_INLINE Vec log1p(Vec x) {
  const Vec sum = x + 1.0f, logarithm = log(sum);
  return (sum > 0.0f) & (sum < 1e7f) ? logarithm + (x - (sum - 1.0f)) / sum : logarithm;
}

// Least-squares fits: of erf(x) / x up to 1, and from there of log(1 - erf(x)).
BIGRU_INLINE Vec erf(Vec x) {
  const Vec size = lesser(magnitude(x), splat(4.0f));
  const Vec near = size * polynomial(size * size, {1.12837911f, -0.37612626f, 0.112835974f, -0.0268543251f,
                                                   0.00518930377f, -0.000801878225f, 7.88225516e-05f});
  const Vec far =
      1.0f - exp(polynomial(size - 1.0f, {-1.84960556f, -2.63896751f, -0.843107641f, -0.0415606722f,
                                          0.010039906f, -0.0020046446f, 0.000285697635f, -2.09397731e-05f}));
  return Vec(Words(size > 1.0f ? far : near) | (Words(x) & 0x80000000u));
}

BIGRU_INLINE Vec relu(Vec x) { return greater(x, Vec{}); }

}  // namespace
}  // namespace bigru
