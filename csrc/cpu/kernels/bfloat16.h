// Rounding activations to bfloat16, and the processors' instruction for two products of such numbers.
// In a word, the earlier number has the upper half. x86 adds that half's product first, so its instruction
// gives the bits of plain multiply-adds in order.
#pragma once

#include "cpu/kernels/simd.h"

namespace bigru {
namespace {

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool kHasBfloat16Pairs = true;
#else
constexpr bool kHasBfloat16Pairs = false;
#endif

BIGRU_INLINE Vec earlier_of(Words pairs) { return Vec(pairs & 0xffff0000u); }
BIGRU_INLINE Vec later_of(Words pairs) { return Vec(pairs << 16); }

// Adds to each lane the products of its two numbers of w and x.
BIGRU_INLINE Vec dot_pairs(Vec sum, Words w, Words x) {
#if defined(__AVX512BF16__)
  // As an intrinsic, GCC 12 copies every sum to another register and back on each turn of the loop.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(w), vreinterpretq_bf16_u32(x));
#else
  return mul_add(later_of(w), later_of(x), mul_add(earlier_of(w), earlier_of(x), sum));
#endif
}

// To the nearest bfloat16, ties to even. NaN stays NaN.
BIGRU_INLINE Vec nearest_bfloat16(Vec x) {
  const Words bits = Words(x);
  return x == x ? earlier_of(bits + 0x7fffu + (bits >> 16 & 1u)) : splat(kNan);
}

// Both write whole vectors: one of floats, the other of pairs.
inline void round_to_floats(const float* x, Index n, float* out) {
  each_vector(n, [&](Index i, Index left) { store(out + i, nearest_bfloat16(load_first(x + i, left))); });
}

inline void round_to_pairs(const float* x, Index n, std::uint32_t* out) {
  using Couples = std::uint64_t __attribute__((vector_size(4 * kLanes)));
  using Pairs = std::uint32_t __attribute__((vector_size(2 * kLanes)));
  each_vector(n, [&](Index i, Index left) {
    const Couples rounded = Couples(nearest_bfloat16(load_first(x + i, left)));
    const Pairs pairs = __builtin_convertvector(rounded | rounded >> 48, Pairs);
    __builtin_memcpy(out + i / 2, &pairs, sizeof pairs);
  });
}

}  // namespace
}  // namespace bigru
