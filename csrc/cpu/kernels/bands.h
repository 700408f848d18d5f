// One sequence waits for its recurrent matrix, so this reads only about half of it in each step.
//
// A band is some consecutive outputs of the matrix. A unit's next state needs only its own gates, so when a
// sweep reaches a band, the units of the bands behind it already have theirs. Each weight that multiplies one
// of those units then serves two steps. The sweep back does the same with the other triangle of the matrix.
#pragma once

#include "cpu/kernels/cells.h"

namespace bigru {
namespace {

constexpr Index kBandPanels = kBandOutputs / kPanel, kBandVectors = 3 * kBandPanels;

// The units that have a gate in the band. Every sum is a chain over the inputs up to the last of these, plus
// a chain over the rest. That holds in a batch too, so a row has the same bits however it is run.
template <int kGates>
BIGRU_INLINE Span diagonal_of(const Matrix& m, Index band) {
  const Index first = band * kBandVectors / kGates, last = ((band + 1) * kBandVectors + kGates - 1) / kGates;
  return {first * kLanes, lesser(last * kLanes, m.depth)};
}

// One step's product of any rows, for the panels [first, last).
template <int kGates>
BIGRU_INLINE void multiply_bands(const Product& product, const Matrix& m, Index first, Index last,
                                 bool backwards, const Sums& sums) {
  sweep(first / kBandPanels, (last + kBandPanels - 1) / kBandPanels, 1, backwards, [&](Index band, Index) {
    const Index begin = greater(band * kBandPanels, first), end = lesser((band + 1) * kBandPanels, last);
    sweep(begin, end, product.tile_panels(), backwards, [&](Index panel, Index panels) {
      product.multiply(panel, panels, {sums.first + 3 * (panel - first), sums.pitch},
                       diagonal_of<kGates>(m, band).last);
    });
  });
}

// The sums of some panels, for one step or two. They stay in the registers.
template <int kSteps, int kPanels>
struct BandTile {
  Vec sums[kSteps][3 * kPanels] = {};

  BIGRU_INLINE void add(const Matrix& m, Index panel, const float* const* states, Span inputs) {
    const std::uint32_t* group = m.words + (panel * m.groups + inputs.first) * kPanel;
    BIGRU_UNROLL_TWICE for (Index k = inputs.first; k < inputs.last; ++k, group += kPanel) {
      Tile<kSteps, 3 * kPanels>::add_products(
          m, group, states, k, sums, [](Words w) { return Vec(w); },
          [](Vec sum, Vec w, const float* at) { return mul_add(w, splat(*at), sum); });
    }
  }
};

// Successive steps of one sequence, from the patch's first row on.
template <Cell kCell>
class BandedSteps {
 public:
  BandedSteps(const RecurrentLayer& layer, const Patch& patch)
      : m_(*layer.recurrent),
        bias_(layer.bias),
        bands_((m_.panels + kBandPanels - 1) / kBandPanels),
        row_(patch.rows),
        fed_(input_sums(patch)),
        backwards_(patch.backwards),
        sums_(static_cast<Vec*>(patch.scratch)),
        early_(sums_ + 3 * m_.panels) {}

  __attribute__((noinline)) void run(Index steps) {
    for (Index panel = 0; panel < m_.panels; ++panel) begin_sums(panel);
    for (; steps > 0; --steps, ++row_, backwards_ = !backwards_) {
      for (Index i = 0; i < bands_; ++i) advance(backwards_ ? bands_ - 1 - i : i);
      if (fed_.first) fed_.first += fed_.pitch;
    }
  }

 private:
  static constexpr int kGates = gate_count(kCell), kPanels = most_panels(2);

  // What a sweep before the first would have made.
  BIGRU_INLINE void begin_sums(Index panel) const {
    const Span diagonal = diagonal_of<kGates>(m_, panel / kBandPanels);
    BandTile<1, 1> tile;
    tile.add(m_, panel, &row_->hidden, backwards_ ? Span{0, diagonal.first} : Span{diagonal.last, m_.depth});
    BIGRU_UNROLL for (int v = 0; v < 3; ++v) early_[3 * panel + v] = tile.sums[0][v];
  }

  // Ends this step's sums, and begins the next's.
  template <int kCount>
  BIGRU_INLINE void multiply(Index panel, Span diagonal) const {
    constexpr int kVectors = 3 * kCount;
    const Matrix m = m_;
    const float* const states[] = {row_->hidden, row_->out};
    Vec *sums = sums_ + 3 * panel, *early = early_ + 3 * panel;
    BandTile<1, kCount> lower;
    BandTile<2, kCount> both;
    if (backwards_) {
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) lower.sums[0][v] = early[v];
      lower.add(m, panel, states, diagonal);
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = lower.sums[0][v];
      both.add(m, panel, states, {diagonal.last, m.depth});
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[v] += both.sums[0][v];
        early[v] = both.sums[1][v];
      }
    } else {
      both.add(m, panel, states, {0, diagonal.first});
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) {
        lower.sums[0][v] = both.sums[0][v];
        sums[v] = early[v];
        early[v] = both.sums[1][v];
      }
      lower.add(m, panel, states, diagonal);
      BIGRU_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += lower.sums[0][v];
    }
  }

  // The blocks of units whose last gates this sweep finds in the band.
  BIGRU_INLINE Span completed_by(Index band) const {
    const Index rounding = backwards_ ? kGates - 1 : 0, blocks = (m_.width + kLanes - 1) / kLanes;
    return {(band * kBandVectors + rounding) / kGates,
            lesser(((band + 1) * kBandVectors + rounding) / kGates, blocks)};
  }

  BIGRU_INLINE void advance(Index band) const {
    const auto [first, last] = completed_by(band);
    const Sums fed = fed_.first ? Sums{fed_.first + first * kGates, 0} : Sums{};
    Blocks blocks{row_, 1, first, last, m_.width, {sums_ + first * kGates, 0}, fed};
    fetch_gates<kCell>(blocks);
    const Span diagonal = diagonal_of<kGates>(m_, band);
    const Index end = lesser((band + 1) * kBandPanels, m_.panels);
    Index panel = band * kBandPanels;
    for (; panel + kPanels <= end; panel += kPanels) multiply<kPanels>(panel, diagonal);
    if (panel < end) multiply<1>(panel, diagonal);
    if (first < last) finish_blocks<kCell>(blocks, bias_);
  }

  const Matrix m_;
  const float* bias_;
  Index bands_;
  const ProductRow* row_;
  Sums fed_;
  bool backwards_;
  Vec* sums_;
  Vec* early_;  // the part of each sum that the sweep before has made
};

}  // namespace
}  // namespace bigru
