// The gates of each kind of cell, from the sums of its products.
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

template <Cell kCell>
BIGRU_INLINE void finish_blocks(Blocks& blocks, const float* bias) {
  if (blocks.fed.first) return finish_cells<kCell, true>(blocks, bias);
  blocks.fed = blocks.own;  // not read
  finish_cells<kCell, false>(blocks, bias);
}

BIGRU_INLINE Sums input_sums(const Patch& patch) {
  return {reinterpret_cast<Vec*>(patch.input_sums), patch.pitch / kLanes};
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

}  // namespace
}  // namespace bigru
