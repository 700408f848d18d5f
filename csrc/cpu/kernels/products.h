// The kernels with weights: linear, the fused GRU step, and the two halves of screening.
#pragma once

#include "cpu/kernels/tiles.h"
#include "cpu/kernels/vectors.h"

namespace bigru {
namespace {

// Calls body(panel, panels) to cover [first, last). Each panel meets all the lines while it is in the cache.
template <class Body>
BIGRU_INLINE void sweep(Index first, Index last, Index most_panels, bool backwards, Body body) {
  for (Index left = last - first; left > 0; left -= most_panels) {
    const Index panels = lesser(left, most_panels);
    body(backwards ? first + left - panels : last - left, static_cast<int>(panels));
  }
}

template <class Body>
BIGRU_INLINE void sweep(const Patch& patch, Index most_panels, Body body) {
  sweep(patch.first_panel, patch.last_panel, most_panels, patch.backwards, body);
}

// An odd number of cache lines, so that the lines of a tile do not share a cache set.
constexpr Index byte_stride(Index depth) {
  return ((depth / (4 * kTurnGroups) * kTurnBytes + kTurnBytes + 63) / 64 | 1) * 64;
}

// Uses the front of the scratch, and moves it on.
inline Product prepare(const Matrix& m, const Patch& patch, const float* ProductRow::* which,
                       std::int8_t*& scratch, Factor* factors) {
  for (Index i = 0; i < patch.count; ++i) {
    factors[i].data = patch.rows[i].*which;
    // Other cores wrote part of a lone line. Asked for all at once, its pieces arrive in the time of one.
    for (Index k = 0; patch.count == 1 && k < lesser<Index>(m.depth, 1024); k += 16)
      __builtin_prefetch(patch.rows[i].*which + k);
    if (m.format != Format::Int8) continue;
    factors[i] = quantize(patch.rows[i].*which, m.depth, scratch, nullptr);
    scratch += byte_stride(m.depth);
  }
  return {m, factors, patch.count};
}

// Stores value(line, vector, column, addend) for each vector of these panels of a linear layer.
template <class Value>
BIGRU_INLINE void finish_panels(const Patch& patch, Index panel, int panels, Index width, Value value) {
  const Index start = panel * kPanel, columns = lesser<Index>(panels * kPanel, width - start);
  for (Index r = 0; r < patch.count; ++r) {
    const float* addend = patch.rows[r].addend + start;
    float* out = patch.rows[r].out + start;
    const auto finish = [&](Index vector, Index left) __attribute__((always_inline)) {
      const Index i = vector * kLanes;
      store_first(out + i, left, value(r, vector, start + i, load_first(addend + i, left)));
    };
    if (columns == kPanel) {
      // Dozens of lines are more streams than the processor's own prefetcher follows.
      BIGRU_UNROLL for (int byte = 0; byte < 4 * kPanel; byte += 64)
          __builtin_prefetch(out + kPanel + byte / 4, 1);
      BIGRU_UNROLL for (int vector = 0; vector < 3; ++vector) finish(vector, kLanes);
    } else {
      for (Index vector = 0; vector * kLanes < columns; ++vector) finish(vector, columns - vector * kLanes);
    }
  }
}

void linear(const Matrix& weight, Function activation, const Patch& patch) {
  Factor x[kMaxPatchRows];
  std::int8_t* scratch = static_cast<std::int8_t*>(patch.scratch);
  const Product product = prepare(weight, patch, &ProductRow::x, scratch, x);
  sweep(patch, tile_panels(patch.count), [&](Index panel, int panels) {
    Vec sums[3 * kMaxPatchRows];
    product(panel, panels, sums);
    finish_panels(
        patch, panel, panels, weight.width,
        [&](Index r, Index vector, Index, Vec addend) __attribute__((always_inline)) {
          const Vec y = sums[r * panels * 3 + vector] + addend;
          if (activation == Function::Copy) return y;
          return activation == Function::Relu ? relu(y) : activation == Function::Tanh ? tanh(y) : sigmoid(y);
        });
  });
}

inline bool hidden_is_zero(const Patch& patch, Index width) {
  for (Index i = 0; i < patch.count; ++i)
    for (Index j = 0; j < width; ++j)
      if (patch.rows[i].hidden[j] != 0) return false;
  return true;
}

// Calls body(line, first unit, units, cell) for each vector of units in these panels, on every line.
template <class Body>
BIGRU_INLINE void each_cell(const Patch& patch, Index width, Index panel, int panels, Body body) {
  const Index whole = lesser<Index>(panels, width / kLanes - panel), rest = (panel + whole) * kLanes;
  // One flat loop: in a nest, GCC loads the activations' constants again for each turn of the outer one.
  for (Index left = whole * patch.count, r = 0, i = 0; left > 0; --left) {
    body(patch.rows[r], (panel + i) * kLanes, Index{kLanes}, 3 * (r * panels + i));
    const bool line_ends = ++i == whole;
    r += line_ends;
    i = line_ends ? 0 : i;
  }
  for (Index r = 0; whole < panels && r < patch.count; ++r)
    body(patch.rows[r], rest, width - rest, 3 * (r * panels + whole));
}

// The new state, from the sums of the recurrent product, which are overwritten, and those of the input's.
template <bool kFed>
__attribute__((noinline)) void finish_gates(const Patch patch, Index width, Index panel, int panels,
                                            const float* bias, Vec* own, const Vec* fed) {
  // Two short passes overlap better than one long chain of dependent divisions.
  each_cell(patch, width, panel, panels,
            [&](const ProductRow& line, Index unit, Index units, Index cell) __attribute__((always_inline)) {
              Vec given[3], mine[3];
              BIGRU_UNROLL for (int gate = 0; gate < 3; ++gate) {
                given[gate] = load_first(line.addend + gate * width + unit, units);
                if constexpr (kFed) given[gate] += fed[cell + gate];
                mine[gate] = own[cell + gate] + load_first(bias + gate * width + unit, units);
              }
              own[cell + 1] = sigmoid(given[1] + mine[1]);
              own[cell + 2] = mul_add(sigmoid(given[0] + mine[0]), mine[2], given[2]);
            });
  each_cell(patch, width, panel, panels,
            [&](const ProductRow& line, Index unit, Index units, Index cell) __attribute__((always_inline)) {
              const Vec fresh = tanh(own[cell + 2]), old = load_first(line.hidden + unit, units);
              store_first(line.out + unit, units, mul_add(own[cell + 1], old - fresh, fresh));
            });
}

// These often lie in another core's cache; the product hides the wait.
BIGRU_INLINE void fetch_gates(const Patch& patch, Index width, Index panel, int panels) {
  const Index first = (panel * kLanes + 15) / 16 * 16;  // once for each cache line
  for (Index unit = first; unit < (panel + panels) * kLanes; unit += 16) {
    for (Index r = 0; r < patch.count; ++r) {
      for (int gate = 0; gate < 3; ++gate) __builtin_prefetch(patch.rows[r].addend + gate * width + unit);
      __builtin_prefetch(patch.rows[r].out + unit, 1);
    }
  }
}

void gru(const Matrix& recurrent, const Matrix* input, const float* bias, const Patch& patch) {
  const Index width = recurrent.width;
  Factor hidden[kMaxPatchRows], x[kMaxPatchRows];
  std::int8_t* scratch = static_cast<std::int8_t*>(patch.scratch);
  const Product own_product = prepare(recurrent, patch, &ProductRow::hidden, scratch, hidden);
  const Product fed_product = input ? prepare(*input, patch, &ProductRow::x, scratch, x) : own_product;
  const bool at_rest = recurrent.finite && hidden_is_zero(patch, width);

  // A lone line goes through many tiles before its gates, so that those have enough to overlap.
  const int tile = tile_panels(patch.count), run = patch.count == 1 ? 8 * tile : tile;
  sweep(patch, run, [&](Index first, int count) {
    Vec own[3 * kMaxPatchRows], fed[3 * kMaxPatchRows];
    sweep(first, first + count, tile, patch.backwards, [&](Index panel, int panels) {
      const Index cell = 3 * (panel - first);
      fetch_gates(patch, width, panel, panels);
      if (at_rest) {
        for (Index i = 0; i < 3 * panels * patch.count; ++i) own[cell + i] = Vec{};
      } else {
        own_product(panel, panels, own + cell);
      }
      if (input) fed_product(panel, panels, fed + cell);
    });
    (input ? finish_gates<true> : finish_gates<false>)(patch, width, first, count, bias, own, fed);
  });
}

// At least |x|: the factor covers the roundings of the sum, the term covers squares that underflow.
inline float norm_above(const float* x, Index n) { return __builtin_sqrtf(dot(x, x, n)) * 1.01f + 1e-16f; }

void upper_bounds(const Bounds& bounds, int planes, const Patch& patch) {
  const Matrix& m = bounds.centred;
  Factor x[2 * kMaxPatchRows];
  float size[kMaxPatchRows], lost[kMaxPatchRows], shift[kMaxPatchRows];
  float* residual = static_cast<float*>(patch.scratch);
  std::int8_t* bytes = static_cast<std::int8_t*>(patch.scratch) + (m.depth / 16 + 1) * 64;
  for (Index i = 0; i < patch.count; ++i) {
    map(Function::Mul, patch.rows[i].x, bounds.balance, nullptr, m.depth, residual);
    size[i] = norm_above(residual, m.depth);
    shift[i] = size[i] < 1e15f ? dot(bounds.mean, residual, m.depth) : kNan;
    for (int plane = 0; plane < planes; ++plane, bytes += byte_stride(m.depth))
      x[i * planes + plane] = quantize(residual, m.depth, bytes, residual);
    lost[i] = norm_above(residual, m.depth);
  }
  const Product product(m, x, patch.count * planes);
  const float *norm = bounds.norm, *error = bounds.error;
  sweep(patch, tile_panels(patch.count * planes), [&](Index panel, int panels) {
    Vec sums[6 * kMaxPatchRows];
    product(panel, panels, sums);
    finish_panels(patch, panel, panels, m.width,
                  [&](Index r, Index vector, Index column, Vec addend) __attribute__((always_inline)) {
                    const Vec* sum = sums + r * planes * panels * 3 + vector;
                    Vec bound = (planes == 1 ? sum[0] : sum[0] + sum[panels * 3]) + shift[r];
                    bound = mul_add(load(norm + column), splat(lost[r]), bound);
                    return mul_add(load(error + column), splat(size[r]), bound) + addend;
                  });
  });
}

constexpr int kRescoredRows = 16;

// Rescores up to kRows rows, each in a lane of its own. Meanwhile it fetches the rows that come next, one
// after another: they are scattered, and each would otherwise be waited for.
template <int kRows>
BIGRU_INLINE void rescore_together(const float* weight, Index depth, const float* x, const std::int32_t* ids,
                                   Index count, float* sums) {
  constexpr int kChains = kRows / kLanes;
  const auto row_of = [&](Index i) { return weight + ids[lesser(i, count - 1)] * depth; };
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
      BIGRU_UNROLL for (int j = 0; j < 4; ++j) sum[c] = mul_add(columns[j], splat(x[k + j]), sum[c]);
    }
  }
  float chains[kRows];
  BIGRU_UNROLL for (int c = 0; c < kChains; ++c) store(chains + c * kLanes, sum[c]);
  for (int r = 0; r < lesser<Index>(kRows, count); ++r) {
    for (Index j = k; j < depth; ++j) chains[r] = mul_add(row[r][j], x[j], chains[r]);
    sums[r] = chains[r];
  }
}

void rescore(const float* weight, Index depth, const float* x, const std::int32_t* ids, Index count,
             float* sums) {
  for (Index r = 0; r < lesser<Index>(kRescoredRows, count); ++r)
    for (Index k = 0; k < depth; k += 16) __builtin_prefetch(weight + ids[r] * depth + k);
  Index first = 0;
  for (; count - first > kLanes; first += kRescoredRows)
    rescore_together<kRescoredRows>(weight, depth, x, ids + first, count - first, sums + first);
  if (first < count) rescore_together<kLanes>(weight, depth, x, ids + first, count - first, sums + first);
}

}  // namespace
}  // namespace bigru
