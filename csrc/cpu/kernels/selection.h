// The passes over a vocabulary from which the sampler is built. None of them sorts.
#pragma once

#include "cpu/kernels/vector_math.h"

namespace bigru {
namespace {

Range range(const float* x, Index n) {
  const Vec top = splat(kInfinity);
  Vec low = top, high = -top;
  unsigned ordered = kAllLanes;
  each_vector(n, [&](Index i, Index left) {
    const Vec value = load_first(x + i, left, -kInfinity);
    low = lesser(low, value == -top ? top : value);
    high = greater(high, value);
    ordered &= lanes_at_most(value, value);
  });
  return {lowest(low), highest(high), ordered != kAllLanes};
}

double exponentiate(const float* x, Index n, float best, float temperature, float* out) {
  Doubles sums{};
  each_vector(n, [&](Index i, Index left) {
    const Vec below = load_first(x + i, left, -kInfinity) - best;
    const Vec weight = exp(temperature == 1 ? below : below / temperature);
    if (out) store_first(out + i, left, weight);
    sums += widen(weight);
  });
  return total(sums);
}

// How many values lie before the first whole vector in memory. Loads across cache lines take twice as long.
inline Index unaligned_head(const float* x, Index n) {
  return lesser<Index>(n, -reinterpret_cast<std::uintptr_t>(x) / sizeof(float) % kLanes);
}

bool group_maxima(const float* x, Index n, Index groups, float* maxima) {
  constexpr Index kDeep = 8;
  for (Index g = 0; g < groups; g += kLanes) store(maxima + g, splat(-kInfinity));
  unsigned ordered = kAllLanes;
  const auto take = [&](Index start, Index count) {
    each_vector(count, [&](Index g, Index left) {
      const Vec value = load_first(x + start + g, left, -kInfinity);
      store(maxima + g, greater(load(maxima + g), value));
      ordered &= lanes_at_most(value, value);
    });
  };
  Index start = unaligned_head(x, n);
  take(0, start);
  for (; start + kDeep * groups <= n; start += kDeep * groups) {
    Ints nans{};
    for (Index g = 0; g < groups; g += kLanes) {
      Vec peak = load(maxima + g);
      BIGRU_UNROLL for (Index row = 0; row < kDeep; ++row) {
        const Vec value = load(x + start + row * groups + g);
        peak = greater(peak, value);
        nans |= value != value;
      }
      store(maxima + g, peak);
    }
    if (any_nan(Vec(nans))) return true;
  }
  for (; start < n; start += groups) take(start, lesser(groups, n - start));
  return ordered != kAllLanes;
}

double mass(const float* x, const float* weights, Index n, float floor) {
  if (!weights) {
    Ints counts{};
    each_vector(n, [&](Index i, Index left) { counts -= load_first(x + i, left, kNan) >= floor; });
    return total(counts);
  }
  Doubles sums{};
  each_vector(n, [&](Index i, Index left) {
    const Vec weight = load_first(weights + i, left);
    sums += widen(load_first(x + i, left) >= floor ? weight : Vec{});
  });
  return total(sums);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each mask of lanes, the numbers of those that are set, a byte each.
struct SetLanes {
  std::uint64_t of[kAllLanes + 1] = {};

  constexpr SetLanes() {
    for (unsigned mask = 0; mask <= kAllLanes; ++mask)
      for (int lane = kLanes - 1; lane >= 0; --lane)
        if (mask >> lane & 1) of[mask] = of[mask] << 8 | lane;
  }
};
constexpr SetLanes kSetLanes;
#endif

// Writes start + i for each bit i of the mask, and may write a whole vector. Returns how many there are.
BIGRU_INLINE Index store_places(std::int32_t* ids, Index start, unsigned mask) {
#if defined(__AVX512F__)
  const Ints places = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + static_cast<int>(start);
  _mm512_storeu_si512(ids, _mm512_maskz_compress_epi32(static_cast<__mmask16>(mask), __m512i(places)));
  return __builtin_popcount(mask);
#elif defined(__AVX2__)
  const Ints places =
      Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(&kSetLanes.of[mask]))) + static_cast<int>(start);
  __builtin_memcpy(ids, &places, sizeof places);
  return __builtin_popcount(mask);
#else
  Index count = 0;
  for (; mask; mask &= mask - 1) ids[count++] = static_cast<std::int32_t>(start + __builtin_ctz(mask));
  return count;
#endif
}

Index collect(const float* x, Index n, float low, float high, std::int32_t* ids) {
  constexpr Index kBlock = 4 * kLanes, kBlocks = 128;
  Index count = 0;
  const auto take = [&](Index i, Index left) __attribute__((always_inline)) {
    const Vec value = load_first(x + i, left, kNan);
    count +=
        store_places(ids + count, i, lanes_at_most(splat(low), value) & lanes_at_most(value, splat(high)));
  };
  Index start = n > 4 * kBlock ? unaligned_head(x, n) : 0;
  if (start) take(0, start);
  while (start + kBlock <= n) {
    // In a vocabulary, most blocks hold nothing that reaches `low`. A branch on that would often go wrong.
    Index promising[kBlocks], found = 0;
    for (const Index end = lesser(start + kBlocks * kBlock, n); start + kBlock <= end; start += kBlock) {
      Vec peak = splat(-kInfinity);
      BIGRU_UNROLL for (Index i = 0; i < kBlock; i += kLanes) peak = greater(peak, load(x + start + i));
      promising[found] = start;
      found += lanes_at_most(splat(low), peak) != 0;
    }
    for (Index block = 0; block < found; ++block) {
      BIGRU_UNROLL for (Index i = 0; i < kBlock; i += kLanes) take(promising[block] + i, kLanes);
    }
  }
  for (; start < n; start += kLanes) take(start, n - start);
  return count;
}

Index filter(const float* x, float* weights, Index n, float floor, float least) {
  Ints counts{};
  each_vector(n, [&](Index i, Index left) {
    const Vec weight = load_first(weights + i, left);
    const Ints stays = (load_first(x + i, left, kNan) >= floor) & (weight >= least);
    store_first(weights + i, left, Vec(Ints(weight) & stays));
    counts -= stays;
  });
  return total(counts);
}

}  // namespace
}  // namespace bigru
