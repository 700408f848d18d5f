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

// The new state, from the sums of the recurrent product, which are overwritten. Only a GRU has to keep those
// of the input's product apart, in `fed`. Two short passes overlap better than one long chain of divisions.
template <Cell kCell, bool kFed>
__attribute__((noinline)) void finish_cells(const Blocks blocks, const float* bias, Vec* own,
                                            const Vec* fed) {
  constexpr int kGates = gate_count(kCell);
  const Index width = blocks.width;
  each_block<kGates>(
      blocks, [&](const ProductRow& row, Index unit, Index units, Index at) __attribute__((always_inline)) {
        Vec given[kGates], mine[kGates];
        BIGRU_UNROLL for (int gate = 0; gate < kGates; ++gate) {
          given[gate] = load_first(row.addend + gate * width + unit, units);
          if constexpr (kFed) given[gate] += fed[at + gate];
          mine[gate] = own[at + gate] + load_first(bias + gate * width + unit, units);
        }
        if constexpr (kCell == Cell::Gru) {
          own[at] = mul_add(sigmoid(given[0] + mine[0]), mine[2], given[2]);
          own[at + 1] = sigmoid(given[1] + mine[1]);
        } else if constexpr (kCell == Cell::Lstm) {
          const Vec admitted = sigmoid(given[0] + mine[0]) * tanh(given[2] + mine[2]);
          own[at] = mul_add(sigmoid(given[1] + mine[1]), load_first(row.memory + unit, units), admitted);
          own[at + 1] = given[3] + mine[3];
        } else {
          const Vec sum = given[0] + mine[0];
          store_first(row.out + unit, units, kCell == Cell::Tanh ? tanh(sum) : relu(sum));
        }
      });
  if constexpr (kGates > 1) {
    each_block<kGates>(
        blocks, [&](const ProductRow& row, Index unit, Index units, Index at) __attribute__((always_inline)) {
          const Vec squashed = tanh(own[at]);
          if constexpr (kCell == Cell::Gru) {
            const Vec old = load_first(row.hidden + unit, units);
            store_first(row.out + unit, units, mul_add(own[at + 1], old - squashed, squashed));
          } else {
            store_first(row.memory_out + unit, units, own[at]);
            store_first(row.out + unit, units, sigmoid(own[at + 1]) * squashed);
          }
        });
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
    finish_cells<kCell, false>(blocks, layer.bias, sums, nullptr);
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
