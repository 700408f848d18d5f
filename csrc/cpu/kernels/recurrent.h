// A step of a recurrent layer: its products, and the cell's gates while the sums are still in the cache.
#pragma once

#include "cpu/kernels/bands.h"

namespace bigru {
namespace {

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

  static BIGRU_INLINE void multiply_own(const RecurrentLayer& layer, const Product& product, Index first,
                                        Index last, bool backwards, const Sums& sums) {
    if (!has_bands(*layer.recurrent, kCell)) return product.multiply_all(first, last, backwards, sums);
    multiply_bands<kGates>(product, *layer.recurrent, first, last, backwards, sums);
  }

  // The same for a row of which some panels are known.
  static void multiply_unknown(const RecurrentLayer& layer, const Product& product, const Patch& patch,
                               Index first, Index last, Vec* sums) {
    for (Index begin = first, end = first; begin < last; sums += 3 * (end - begin), begin = end) {
      while (end < last && patch.is_known[end] == patch.is_known[begin]) ++end;
      if (patch.is_known[begin]) {
        for (Index v = 0; v < 3 * (end - begin); ++v)
          sums[v] = load(patch.known_sums + begin * kPanel + v * kLanes);
      } else {
        multiply_own(layer, product, begin, end, patch.backwards, {sums, 0});
      }
    }
  }

  static void multiply_state(const RecurrentLayer& layer, const Patch& patch) {
    char* scratch = static_cast<char*>(patch.scratch);
    Factor hidden;
    prepare(*layer.recurrent, patch, &ProductRow::hidden, scratch, &hidden);
    multiply_own(layer, Product(*layer.recurrent, &hidden, 1), patch.first, patch.last, false,
                 input_sums(patch));
  }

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
    if (own_product && patch.is_known) {
      multiply_unknown(layer, *own_product, patch, first_panel, last_panel, own);
    } else if (own_product) {
      multiply_own(layer, *own_product, first_panel, last_panel, patch.backwards, {own, pitch});
    } else {
      for (Index i = 0; i < patch.count * pitch; ++i) own[i] = Vec{};
    }
    if (fed_product) {
      const Sums sums = kKeepsApart ? Sums{fed, pitch} : Sums{own, pitch, true};
      fed_product->multiply_all(first_panel, last_panel, patch.backwards, sums);
      if (kKeepsApart) blocks.fed = sums;
    }
    finish_blocks<kCell>(blocks, layer.bias);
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
    for (Index left = patch.count; left > 0; --left, ++one.rows, one.backwards = !one.backwards) {
      const bool at_rest = one.rows == patch.rows && recurrent.finite && hidden_is_zero(one, recurrent.depth);
      if (!at_rest && left > 1 && has_bands(recurrent, kCell))
        return BandedSteps<kCell>(layer, one).run(left);
      char* scratch = static_cast<char*>(patch.scratch);
      hidden = factor_of(recurrent, one.rows->hidden, scratch);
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

void multiply_state(const RecurrentLayer& layer, const Patch& patch) {
  with_cell(layer.cell, [&](auto kernel) { kernel.multiply_state(layer, patch); });
}

void step(const RecurrentLayer& layer, const Patch& patch) {
  with_cell(layer.cell, [&](auto kernel) { kernel.step(layer, patch); });
}

void steps(const RecurrentLayer& layer, const Patch& patch) {
  with_cell(layer.cell, [&](auto kernel) { kernel.steps(layer, patch); });
}

}  // namespace
}  // namespace bigru
