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
  Index width;    // the layer's units
  Sums own, fed;  // of the recurrent product and the input's, from the first block on
};

// Calls body(row, first unit, units, own sums, fed sums) for each block, on every row.
template <int kGates, class Body>
BIGRU_INLINE void each_block(const Blocks& blocks, Body body) {
  const auto visit = [&](Index r, Index i, Index units) __attribute__((always_inline)) {
    body(blocks.rows[r], (blocks.first + i) * kLanes, units,
         blocks.own.first + r * blocks.own.pitch + kGates * i,
         blocks.fed.first + r * blocks.fed.pitch + kGates * i);
  };
  const Index whole = lesser(blocks.last, blocks.width / kLanes) - blocks.first;
  // One flat loop: in a nest, GCC loads the activations' constants again for each turn of the outer one.
  for (Index left = whole * blocks.count, r = 0, i = 0; left > 0; --left) {
    visit(r, i, kLanes);
    const bool row_ends = ++i == whole;
    r += row_ends;
    i = row_ends ? 0 : i;
  }
  for (Index r = 0; blocks.first + whole < blocks.last && r < blocks.count; ++r)
    visit(r, whole, blocks.width % kLanes);
}

// A cell's arithmetic for one block of units is in two halves, between which it holds two vectors.
struct Halfway {
  Vec value;  // the memory of an LSTM; otherwise the new state before its activation
  Vec gate;   // the GRU's update gate, or the LSTM's output gate before its sigmoid
};

// From the sums of the recurrent product, and if kFed those of the input's product.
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
    return {given[2] + mine[2] / sigmoid_divisor(given[0] + mine[0]),
            1.0f / sigmoid_divisor(given[1] + mine[1])};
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
__attribute__((noinline)) void finish_cells(const Blocks blocks, const float* bias) {
  constexpr int kGates = gate_count(kCell);
  each_block<kGates>(blocks, [&](const ProductRow& row, Index unit, Index units, Vec* own,
                                 const Vec* fed) __attribute__((always_inline)) {
    const Halfway halfway = open_gates<kCell, kFed>(row, bias, blocks.width, unit, units, own, fed);
    if constexpr (kGates == 1) return store_state<kCell>(row, unit, units, halfway);
    own[0] = halfway.value;
    own[1] = halfway.gate;
  });
  if constexpr (kGates == 1) return;
  each_block<kGates>(
      blocks, [&](const ProductRow& row, Index unit, Index units, const Vec* own, const Vec*)
                  __attribute__((always_inline)) { store_state<kCell>(row, unit, units, {own[0], own[1]}); });
}

BIGRU_INLINE Sums input_sums(const Patch& patch) {
  return {reinterpret_cast<Vec*>(patch.input_sums), patch.pitch / kLanes};
}

// Successive steps of a float32 layer so small that all its sums fit the registers. Such a step is one chain
// of latencies, which nothing else may lengthen. The bits are those of the general way.
template <Cell kCell, int kBlocks>
__attribute__((noinline)) void small_steps(const RecurrentLayer& layer, const Patch& patch) {
  constexpr int kGates = gate_count(kCell), kVectors = kGates * kBlocks;
  const Matrix m = *layer.recurrent;
  const float* bias = layer.bias;
  const Vec none[kVectors] = {};
  const Vec* fed = patch.input_sums ? input_sums(patch).first : none;
  const Index fed_pitch = patch.input_sums ? input_sums(patch).pitch : 0;
  for (const ProductRow* each = patch.rows; each < patch.rows + patch.count; ++each, fed += fed_pitch) {
    const ProductRow row = *each;
    Vec sums[kVectors] = {};
    BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) __builtin_prefetch(fed + 2 * fed_pitch + v);
    const std::uint32_t* group = m.words;
    for (Index k = 0; k < m.depth; ++k, group += kPanel) {
      const Vec x = splat(row.hidden[k]);
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] =
          mul_add(Vec(weight_word(m, group, v)), x, sums[v]);
    }
    const auto units = [&](int block) { return block + 1 < kBlocks ? kLanes : m.width - block * kLanes; };
    Halfway halfway[kBlocks];
    BIGRU_UNROLL for (int b = 0; b < kBlocks; ++b) halfway[b] = open_gates<kCell, true>(
        row, bias, m.width, b * kLanes, units(b), sums + b * kGates, fed + b * kGates);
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
BIGRU_INLINE void fetch_gates(const Blocks& blocks) {
  constexpr int kGates = gate_count(kCell);
  // Once for each cache line.
  for (Index unit = (blocks.first * kLanes + 15) / 16 * 16; unit < blocks.last * kLanes; unit += 16) {
    for (Index r = 0; r < blocks.count; ++r) {
      const ProductRow& row = blocks.rows[r];
      BIGRU_UNROLL for (int gate = 0; gate < kGates; ++gate) {
        const Index vector =
            r * blocks.fed.pitch + (unit / kLanes - blocks.first) * kGates + gate * 16 / kLanes;
        if (blocks.fed.first) {
          __builtin_prefetch(blocks.fed.first + vector);
        } else {
          __builtin_prefetch(row.addend + gate * blocks.width + unit);
        }
      }
      __builtin_prefetch(row.out + unit, 1);
      if constexpr (kCell == Cell::Lstm) {
        __builtin_prefetch(row.memory + unit);
        __builtin_prefetch(row.memory_out + unit, 1);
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
    const Index pitch = 3 * (last_panel - first_panel);
    Blocks blocks{
        patch.rows,       patch.count, first, last, layer.recurrent->width, {own + first * kGates % 3, pitch},
        input_sums(patch)};
    if (blocks.fed.first) blocks.fed.first += first * kGates - patch.first * kGates / 3 * 3;
    fetch_gates<kCell>(blocks);
    if (own_product) {
      own_product->multiply_all(first_panel, last_panel, patch.backwards, {own, pitch});
    } else {
      for (Index i = 0; i < patch.count * pitch; ++i) own[i] = Vec{};
    }
    if (fed_product) {
      const Sums sums = kKeepsApart ? Sums{fed, pitch} : Sums{own, pitch, true};
      fed_product->multiply_all(first_panel, last_panel, patch.backwards, sums);
      if (kKeepsApart) blocks.fed = sums;
    }
    if (blocks.fed.first) return finish_cells<kCell, true>(blocks, layer.bias);
    blocks.fed = blocks.own;  // not read
    finish_cells<kCell, false>(blocks, layer.bias);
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
    Factor hidden[kMaxPatchRows], x[kMaxPatchRows];
    char* scratch = static_cast<char*>(patch.scratch);
    prepare(recurrent, patch, &ProductRow::hidden, scratch, hidden);
    if (layer.input) prepare(input, patch, &ProductRow::x, scratch, x);
    const Product own_product(recurrent, hidden, patch.count), fed_product(input, x, patch.count);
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
      if (one.input_sums) one.input_sums += one.pitch;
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

void multiply(const Matrix& weight, const Patch& patch) {
  Factor x[kMaxPatchRows];
  char* scratch = static_cast<char*>(patch.scratch);
  prepare(weight, patch, &ProductRow::x, scratch, x);
  const Product product(weight, x, patch.count);
  product.multiply_all(patch.first, patch.last, patch.backwards, input_sums(patch));
}

void step(const RecurrentLayer& layer, const Patch& patch) {
  with_cell(layer.cell, [&](auto kernel) { kernel.step(layer, patch); });
}

void steps(const RecurrentLayer& layer, const Patch& patch) {
  with_cell(layer.cell, [&](auto kernel) { kernel.steps(layer, patch); });
}

}  // namespace
}  // namespace bigru
