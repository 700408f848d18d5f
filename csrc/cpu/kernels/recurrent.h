// A step of a recurrent layer: its products, and the cell's gates while the sums are still in the cache.
#pragma once

#include "cpu/kernels/product.h"

namespace bigru {
namespace {

// Some consecutive blocks of units, on each of some rows.
struct Blocks {
  const ProductRow* rows;
  Index count;
  Index first, last;
  Index width;  // the layer's units
  Index pitch;  // from one row's sums to the next's
};

// Calls body(row, first unit, units, place of the first gate's sum) for each block, on every row.
template <int kGates, class Body>
BIGRU_INLINE void each_block(const Blocks& blocks, Body body) {
  const Index whole = lesser(blocks.last, blocks.width / kLanes) - blocks.first;
  // One flat loop: in a nest, GCC loads the activations' constants again for each turn of the outer one.
  for (Index left = whole * blocks.count, r = 0, i = 0; left > 0; --left) {
    body(blocks.rows[r], (blocks.first + i) * kLanes, Index{kLanes}, r * blocks.pitch + kGates * i);
    const bool row_ends = ++i == whole;
    r += row_ends;
    i = row_ends ? 0 : i;
  }
  const Index rest = (blocks.first + whole) * kLanes;
  for (Index r = 0; blocks.first + whole < blocks.last && r < blocks.count; ++r)
    body(blocks.rows[r], rest, blocks.width - rest, r * blocks.pitch + kGates * whole);
}

// A cell's arithmetic for one block of units is in two halves, between which it holds two vectors.
struct Halfway {
  Vec value;  // the memory of an LSTM; otherwise the new state before its activation
  Vec gate;   // the GRU's update gate, or the LSTM's output gate before its sigmoid
};

// From the sums of the recurrent product. Only a GRU has to keep those of the input's product apart, in
// `fed`.
template <Cell kCell, bool kFed>
BIGRU_INLINE Halfway open_gates(const ProductRow& row, const float* bias, Index width, Index unit,
                                Index units, const Vec* own, const Vec* fed) {
  constexpr int kGates = gate_count(kCell);
  Vec given[kGates], mine[kGates];
  BIGRU_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    given[gate] = load_first(row.addend + gate * width + unit, units);
    if constexpr (kFed) given[gate] += fed[gate];
    mine[gate] = own[gate] + load_first(bias + gate * width + unit, units);
  }
  if constexpr (kCell == Cell::Gru) {
    return {mul_add(sigmoid(given[0] + mine[0]), mine[2], given[2]), sigmoid(given[1] + mine[1])};
  } else if constexpr (kCell == Cell::Lstm) {
    const Vec kept = load_first(row.memory + unit, units) / sigmoid_divisor(given[1] + mine[1]);
    return {kept + gated_tanh(given[0] + mine[0], given[2] + mine[2]), given[3] + mine[3]};
  } else {
    return {given[0] + mine[0], Vec{}};
  }
}

template <Cell kCell>
BIGRU_INLINE void store_state(const ProductRow& row, Index unit, Index units, Halfway halfway) {
  const auto [value, gate] = halfway;
  if constexpr (kCell == Cell::Gru) {
    const Vec fresh = tanh(value), old = load_first(row.hidden + unit, units);
    store_first(row.out + unit, units, mul_add(gate, old - fresh, fresh));
  } else if constexpr (kCell == Cell::Lstm) {
    store_first(row.memory_out + unit, units, value);
    store_first(row.out + unit, units, gated_tanh(gate, value));
  } else {
    store_first(row.out + unit, units, kCell == Cell::Tanh ? tanh(value) : relu(value));
  }
}

// Overwrites the sums. Two short passes overlap better than one long chain of dependent divisions.
template <Cell kCell, bool kFed>
__attribute__((noinline)) void finish_cells(const Blocks blocks, const float* bias, Vec* own,
                                            const Vec* fed) {
  constexpr int kGates = gate_count(kCell);
  each_block<kGates>(blocks, [&](const ProductRow& row, Index unit, Index units,
                                 Index at) __attribute__((always_inline)) {
    const Halfway halfway = open_gates<kCell, kFed>(row, bias, blocks.width, unit, units, own + at, fed + at);
    if constexpr (kGates == 1) return store_state<kCell>(row, unit, units, halfway);
    own[at] = halfway.value;
    own[at + 1] = halfway.gate;
  });
  if constexpr (kGates == 1) return;
  each_block<kGates>(
      blocks, [&](const ProductRow& row, Index unit, Index units, Index at) __attribute__((always_inline)) {
        store_state<kCell>(row, unit, units, {own[at], own[at + 1]});
      });
}

// Successive steps of a float32 layer so small that all its sums fit the registers. Such a step is one chain
// of latencies, which nothing else may lengthen. The bits are those of the general way.
template <Cell kCell, int kBlocks>
__attribute__((noinline)) void small_steps(const RecurrentLayer& layer, const Patch& patch) {
  constexpr int kGates = gate_count(kCell), kVectors = kGates * kBlocks;
  const Matrix m = *layer.recurrent;
  const float* bias = layer.bias;
  for (const ProductRow* each = patch.rows; each < patch.rows + patch.count; ++each) {
    const ProductRow row = *each;
    Vec sums[kVectors] = {};
    const std::uint32_t* group = m.words;
    for (Index k = 0; k < m.depth; ++k, group += kPanel) {
      const Vec x = splat(row.hidden[k]);
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] =
          mul_add(Vec(weight_word(m, group, v)), x, sums[v]);
    }
    const auto units = [&](int block) { return block + 1 < kBlocks ? kLanes : m.width - block * kLanes; };
    Halfway halfway[kBlocks];
    BIGRU_UNROLL for (int b = 0; b < kBlocks; ++b) halfway[b] =
        open_gates<kCell, false>(row, bias, m.width, b * kLanes, units(b), sums + b * kGates, sums);
    BIGRU_UNROLL for (int b = 0; b < kBlocks; ++b) store_state<kCell>(row, b * kLanes, units(b), halfway[b]);
  }
}

// Returns whether the layer is small enough.
template <Cell kCell, int kBlocks = 1>
BIGRU_INLINE bool try_small_steps(const RecurrentLayer& layer, const Patch& patch) {
  if constexpr (kBlocks > 4 || kBlocks * gate_count(kCell) > 12) {
    return false;
  } else {
    if (patch.last != kBlocks) return try_small_steps<kCell, kBlocks + 1>(layer, patch);
    small_steps<kCell, kBlocks>(layer, patch);
    return true;
  }
}

// These often lie in another core's cache; the product hides the wait.
template <Cell kCell>
BIGRU_INLINE void fetch_gates(const ProductRow* rows, Index count, Index width, Index first, Index last) {
  // Once for each cache line.
  for (Index unit = (first * kLanes + 15) / 16 * 16; unit < last * kLanes; unit += 16) {
    for (const ProductRow* row = rows; row < rows + count; ++row) {
      for (int gate = 0; gate < gate_count(kCell); ++gate)
        __builtin_prefetch(row->addend + gate * width + unit);
      __builtin_prefetch(row->out + unit, 1);
      if constexpr (kCell == Cell::Lstm) {
        __builtin_prefetch(row->memory + unit);
        __builtin_prefetch(row->memory_out + unit, 1);
      }
    }
  }
}

inline bool hidden_is_zero(const Patch& patch, Index depth) {
  for (Index i = 0; i < patch.count; ++i)
    for (Index j = 0; j < depth; ++j)
      if (patch.rows[i].hidden[j] != 0) return false;
  return true;
}

// A few rows go through many blocks before their gates, so that those have enough to overlap.
constexpr Index kBlocksInFlight = 30;

template <Cell kCell>
struct CellKernel {
  static constexpr int kGates = gate_count(kCell);
  // This many blocks fill whole panels.
  static constexpr Index kGrain = kGates == 3 ? 1 : 3;
  static constexpr Index kSums = kMaxPatchRows * kGrain * kGates;
  static_assert(kBlocksInFlight % kGrain == 0 && kBlocksInFlight * kGates <= kSums);

  // One step of the blocks [first, last). Either product may be null. Where the range begins or ends within
  // a panel, that panel's other vectors are computed for nothing.
  static BIGRU_INLINE void advance(const RecurrentLayer& layer, const Product* own_product,
                                   const Product* fed_product, const Patch& patch, Index first, Index last) {
    constexpr bool kKeepsApart = kCell == Cell::Gru;
    Vec own[kSums], fed[kKeepsApart ? kSums : 1];
    const Index first_panel = first * kGates / 3, last_panel = (last * kGates + 2) / 3;
    const Index width = layer.recurrent->width, pitch = 3 * (last_panel - first_panel);
    fetch_gates<kCell>(patch.rows, patch.count, width, first, last);
    if (own_product) {
      own_product->multiply_all(first_panel, last_panel, patch.backwards, {own, pitch});
    } else {
      for (Index i = 0; i < patch.count * pitch; ++i) own[i] = Vec{};
    }
    if (fed_product) {
      const Sums sums = kKeepsApart ? Sums{fed, pitch} : Sums{own, pitch, true};
      fed_product->multiply_all(first_panel, last_panel, patch.backwards, sums);
    }
    const Blocks blocks{patch.rows, patch.count, first, last, width, pitch};
    Vec* sums = own + first * kGates % 3;
    if (kKeepsApart && fed_product) return finish_cells<kCell, kKeepsApart>(blocks, layer.bias, sums, fed);
    finish_cells<kCell, false>(blocks, layer.bias, sums, sums);
  }

  // One step of all the patch's blocks, `grains` grains at a time.
  static BIGRU_INLINE void advance_all(const RecurrentLayer& layer, const Product* own_product,
                                       const Product* fed_product, const Patch& patch, Index grains) {
    sweep(patch.first / kGrain, (patch.last + kGrain - 1) / kGrain, grains, patch.backwards,
          [&](Index grain, Index count) __attribute__((always_inline)) {
            advance(layer, own_product, fed_product, patch, greater(grain * kGrain, patch.first),
                    lesser((grain + count) * kGrain, patch.last));
          });
  }

  static void step(const RecurrentLayer& layer, const Patch& patch) {
    const Matrix &recurrent = *layer.recurrent, &input = layer.input ? *layer.input : recurrent;
    const Index vectors = kGates * vectors_in(recurrent.width);
    Factor hidden[kMaxPatchRows], x[kMaxPatchRows];
    char* scratch = static_cast<char*>(patch.scratch);
    prepare(recurrent, patch, &ProductRow::hidden, scratch, hidden);
    if (layer.input) prepare(input, patch, &ProductRow::x, scratch, x);
    const Product own_product(recurrent, hidden, patch.count, vectors),
        fed_product(input, x, patch.count, vectors);
    const bool at_rest = recurrent.finite && hidden_is_zero(patch, recurrent.depth);
    const int grains = greater(1, static_cast<int>(kBlocksInFlight / kGrain) / static_cast<int>(patch.count));
    advance_all(layer, at_rest ? nullptr : &own_product, layer.input ? &fed_product : nullptr, patch, grains);
  }

  static void steps(const RecurrentLayer& layer, const Patch& patch) {
    const Matrix& recurrent = *layer.recurrent;
    if (recurrent.format == Format::Float32 && try_small_steps<kCell>(layer, patch)) return;
    Factor hidden;
    const Product product(recurrent, &hidden, 1);
    Patch one = patch;
    one.count = 1;
    for (; one.rows < patch.rows + patch.count; ++one.rows, one.backwards = !one.backwards) {
      char* scratch = static_cast<char*>(patch.scratch);
      hidden = factor_of(recurrent, one.rows->hidden, scratch);
      const bool at_rest = one.rows == patch.rows && recurrent.finite && hidden_is_zero(one, recurrent.depth);
      advance_all(layer, at_rest ? nullptr : &product, nullptr, one, kBlocksInFlight / kGrain);
    }
  }
};

// Calls body(CellKernel<cell>{}).
template <class Body>
BIGRU_INLINE void with_cell(Cell cell, Body body) {
  // clang-format off
  switch (cell) {
    case Cell::Gru: return body(CellKernel<Cell::Gru>{});
    case Cell::Lstm: return body(CellKernel<Cell::Lstm>{});
    case Cell::Tanh: return body(CellKernel<Cell::Tanh>{});
    case Cell::Relu: return body(CellKernel<Cell::Relu>{});
  }
  // clang-format on
}

void step(const RecurrentLayer& layer, const Patch& patch) {
  with_cell(layer.cell, [&](auto kernel) { kernel.step(layer, patch); });
}

void steps(const RecurrentLayer& layer, const Patch& patch) {
  with_cell(layer.cell, [&](auto kernel) { kernel.steps(layer, patch); });
}

}  // namespace
}  // namespace bigru
