// Products with a matrix that is not packed: each output is a dot product along its own row of weights.
// Each lane sums every kLanes-th term, and the lanes are then added in pairs, so an output has the same bits
// whichever outputs are computed with it.
#pragma once

#include <utility>

#include "cpu/kernels/simd.h"

namespace bigru {
namespace {

// A tile is four rows of weights by this many inputs.
constexpr int kDotInputs = kTileRows >= 6 ? 6 : kTileRows - 1;

// The sums of neighbouring lanes: those of a, then those of b.
template <int... kLane>
BIGRU_INLINE Vec add_pairs(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane)...) + __builtin_shufflevector(a, b, (2 * kLane + 1)...);
}

// Brings kCount vectors of partial sums into one, in order.
template <int kCount>
BIGRU_INLINE Vec merge(const Vec* sums) {
  if constexpr (kCount == 1) {
    return *sums;
  } else {
    return add_pairs(merge<kCount / 2>(sums), merge<kCount / 2>(sums + kCount / 2),
                     std::make_integer_sequence<int, kLanes>{});
  }
}

// A row of bfloat16 is padded with zeros to whole vectors.
BIGRU_INLINE Vec load_weights(const float* row, Index left) { return load_first(row, left); }
BIGRU_INLINE Vec load_weights(const std::uint16_t* row, Index) {
#if defined(__AVX512F__)
  return Vec(Words(_mm512_cvtepu16_epi32(load<__m256i>(row))) << 16);
#elif defined(__AVX2__)
  return Vec(Words(_mm256_cvtepu16_epi32(load<__m128i>(row))) << 16);
#else
  using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
  return Vec(__builtin_convertvector(load<Halves>(row), Words) << 16);
#endif
}

// Gives each input's merged sums for weights[0 to 3], and meanwhile fetches the four rows `ahead`, if any.
template <int kInputs, class Weight>
__attribute__((noinline)) void dot_tile(const Weight* const* weights, const Weight* const* ahead,
                                        const ProductRow* inputs, Index depth, Vec (*out)[kLanes / 4],
                                        int place) {
  Vec sums[kInputs][4] = {};
  each_vector(depth, [&](Index k, Index left) __attribute__((always_inline)) {
    if (ahead) {
      BIGRU_UNROLL for (int c = 0; c < 4; ++c) __builtin_prefetch(ahead[c] + k, 0, 2);
    }
    Vec x[kInputs];
    BIGRU_UNROLL for (int r = 0; r < kInputs; ++r) x[r] = load_first(inputs[r].x + k, left);
    BIGRU_UNROLL for (int c = 0; c < 4; ++c) {
      Vec w = load_weights(weights[c] + k, left);
#if defined(__AVX2__)
      asm("" : "+v"(w));  // or GCC loads it again for each input
#endif
      BIGRU_UNROLL for (int r = 0; r < kInputs; ++r) sums[r][c] = mul_add(w, x[r], sums[r][c]);
    }
  });
  BIGRU_UNROLL for (int r = 0; r < kInputs; ++r) out[r][place] = merge<4>(sums[r]);
}

template <int kInputs = kDotInputs, class Weight>
BIGRU_INLINE void run_dot_tile(Index count, const Weight* const* weights, const Weight* const* ahead,
                               const ProductRow* inputs, Index depth, Vec (*out)[kLanes / 4], int place) {
  if constexpr (kInputs > 1) {
    if (count < kInputs) return run_dot_tile<kInputs - 1>(count, weights, ahead, inputs, depth, out, place);
  }
  dot_tile<kInputs>(weights, ahead, inputs, depth, out, place);
}

// Calls finish(input, first output, sums) for each vector of the outputs [first, last), on each input.
// Output i is the matrix's row row_of(i).
template <class Weight, class RowOf, class Finish>
BIGRU_INLINE void each_dot(const Matrix& m, const ProductRow* inputs, Index count, Index first, Index last,
                           RowOf row_of, Finish finish) {
  constexpr int kAhead = 16;
  const Index tiles = (count + kDotInputs - 1) / kDotInputs;
  for (Index start = first; start < last; start += kLanes) {
    const Weight* rows[kLanes + kAhead];
    for (int i = 0; i < kLanes + kAhead; ++i)
      rows[i] = reinterpret_cast<const Weight*>(m.words + row_of(lesser(start + i, last - 1)) * m.groups);
    for (Index tile = 0, input = 0; tile < tiles; ++tile) {
      const Index height = tile + 1 == tiles ? count - input : (count - input) / (tiles - tile);
      Vec sums[kDotInputs][kLanes / 4];
      for (int place = 0; place < kLanes / 4; ++place) {
        // The tiles take turns to fetch, so that the wait for memory is spread over all the arithmetic.
        const bool fetches = place * tiles / (kLanes / 4) == tile;
        const Weight* const* weights = rows + 4 * place;
        run_dot_tile(height, weights, fetches ? weights + kAhead : nullptr, inputs + input, m.depth, sums,
                     place);
      }
      for (Index r = 0; r < height; ++r, ++input) finish(input, start, merge<kLanes / 4>(sums[r]));
    }
  }
}

// Calls body(a weight) with the type that an unpacked matrix holds.
template <class Body>
BIGRU_INLINE void with_weight_type(const Matrix& m, Body body) {
  if (m.format == Format::RowMajor) return body(float{});
  body(std::uint16_t{});
}

}  // namespace
}  // namespace bigru
