// How a few dozen rows are multiplied by a matrix: their rounding, and their division into tiles.
#pragma once

#include "cpu/kernels/tiles.h"

namespace bigru {
namespace {

// Calls body(start, count) to cover [first, last), with as few and as even counts as `most` allows.
template <class Body>
BIGRU_INLINE void sweep(Index first, Index last, Index most, bool backwards, Body body) {
  for (Index left = last - first, count; left > 0; left -= count) {
    count = left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
    body(backwards ? first + left - count : last - left, count);
  }
}

// Both are odd numbers of cache lines, so that the rows of a tile do not share a cache set.
constexpr Index byte_stride(Index depth) {
  return ((depth / (4 * kTurnGroups) * kTurnBytes + kTurnBytes + 63) / 64 | 1) * 64;
}
constexpr Index word_stride(Index words) { return ((words + 15) / 16 | 1) * 64; }

// A row as the matrix's tiles read it. A rounded row takes the front of the scratch, which moves on.
BIGRU_INLINE Factor factor_of(const Matrix& m, const float* x, char*& scratch) {
  char* const place = scratch;
  if (m.format == Format::Int8) {
    scratch += byte_stride(m.depth);
    return quantize(x, m.depth, reinterpret_cast<std::int8_t*>(place), nullptr);
  }
  if (m.format == Format::Bfloat16Dot) {
    scratch += word_stride(m.depth);
    round_to_floats(x, m.depth, reinterpret_cast<float*>(place));
    return {place, 1, 0};
  }
  if (kHasBfloat16Pairs && m.format == Format::Bfloat16Pairs) {
    scratch += word_stride(m.groups);
    round_to_pairs(x, m.depth, reinterpret_cast<std::uint32_t*>(place));
    return {place, 1, 0};
  }
  return {x, 1, 0};
}

// Where a product goes: vector v of row r is first[r * pitch + v].
struct Sums {
  Vec* first;
  Index pitch;
  bool adds = false;  // to what is there
};

class Product {
 public:
  // With `offsets`, the inputs are not rounded and the count is a multiple of kTileRows.
  // The sums of the vectors that pad the last panel may be left unwritten.
  Product(const Matrix& m, const Factor* rows, Index count, const Index* offsets = nullptr)
      : m_(m), rows_(rows), offsets_(offsets), groups_{0, m.groups} {
    format_ = m.format == Format::Bfloat16Dot ? Format::Bfloat16 : m.format;
    const int total = static_cast<int>(count);
    const int most_rows = format_ == Format::Int8 ? kInt8Rows : kTileRows;
    tiles_ = 1, height_ = total, taller_ = 0;
    if (total > most_rows) {
      tiles_ = (total + most_rows - 1) / most_rows;
      height_ = total / tiles_;
      taller_ = total % tiles_;
    }
    // A tile of four rows takes all of AVX2's registers, and has none left to decode bfloat16 with.
    widens_ = kTileRows == 4 && format_ == Format::Bfloat16 && count >= kTileRows;
    tile_panels_ = most_panels(count);
    ahead_step_ = ((widens_ ? 2 : 4) * kPanel + tiles_ - 1) / tiles_;
    const bool in_strips = tiles_ > 1 && format_ != Format::Int8 && m.groups > 3 * kStripGroups / 2;
    strip_groups_ = m.groups;
    if (widens_) {
      strip_groups_ = kStripGroups / 2;
    } else if (in_strips) {
      strip_groups_ = m.groups / (m.groups / kStripGroups) + 1;
    }
  }

  // The most panels that multiply() takes.
  Index tile_panels() const { return tile_panels_; }

  // Leaves out the other inputs, which are zero in every row. The sums keep their bits.
  void narrow_to(Span inputs) {
    if (!m_.finite || format_ == Format::Int8) return;
    groups_ = format_ == Format::Float32 ? inputs : Span{inputs.first / 2, (inputs.last + 1) / 2};
  }

  // With a `split`, the float32 inputs from there on are summed apart, and then added.
  __attribute__((noinline)) void multiply(Index panel, Index panels, const Sums& sums,
                                          Index split = INT64_MAX) const {
    Index first = groups_.first;
    do {
      const Index last =
          first + strip_groups_ < lesser(split, groups_.last) ? first + strip_groups_ : groups_.last;
      const std::uint32_t* words = m_.words + (panel * m_.groups + first) * kPanel;
      const auto ahead = reinterpret_cast<std::uintptr_t>(words + (last - first) * kPanel);
      Strip strip{format_,    words,    panel, first,       last, sums.adds || first > groups_.first,
                  sums.pitch, offsets_, ahead, ahead_step_, split};
      if (kTileRows == 4 && widens_) {
        run_widened(strip, sums.first);
      } else {
        run_tiles(strip, static_cast<int>(panels), sums.first);
      }
      first = last;
    } while (first < groups_.last);
  }

  // Any number of panels.
  BIGRU_INLINE void multiply_all(Index first, Index last, bool backwards, const Sums& sums) const {
    sweep(first, last, tile_panels_, backwards, [&](Index panel, Index panels) {
      multiply(panel, panels, {sums.first + 3 * (panel - first), sums.pitch, sums.adds});
    });
  }

 private:
  // All the tiles share a strip of weights. Short tiles would outrun the second-level cache, so their strip
  // fits the first.
  static constexpr Index kStripGroups = (kTileRows < 8 ? 16384 : 73728) / (4 * kPanel);

  BIGRU_INLINE void run_tiles(Strip& strip, int panels, Vec* sums) const {
    const int columns = strip.panel + 1 < m_.panels ? 3 : 3 - static_cast<int>(m_.padding);
    const bool has_full_tiles =
        strip.offsets || strip.format == Format::Float32 || strip.format == Format::Bfloat16Pairs;
    for (int tile = 0, first = 0; tile < tiles_; ++tile) {
      const int rows = height_ + (tile < taller_);
      if (rows == kTileRows && has_full_tiles) {
        run_full_tile(m_, rows_ + first, columns, strip, sums + first * strip.pitch);
      } else {
        run_tile(m_, rows_ + first, rows, panels, strip, sums + first * strip.pitch);
      }
      strip.ahead += ahead_step_ * (strip.last - strip.first);
      first += rows;
    }
  }

  // Turns one panel's strip of bfloat16 into float32, once for all the tiles.
  __attribute__((noinline)) void run_widened(Strip& strip, Vec* sums) const {
    alignas(64) float floats[kStripGroups * kPanel];
    for (Index group = 0; group < strip.last - strip.first; ++group) {
      BIGRU_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        const Words pairs = load<Words>(strip.words + group * kPanel + i);
        store(floats + 2 * group * kPanel + i, earlier_of(pairs));
        store(floats + (2 * group + 1) * kPanel + i, later_of(pairs));
      }
    }
    strip.format = Format::Float32;
    strip.words = reinterpret_cast<const std::uint32_t*>(floats);
    strip.first *= 2;
    strip.last = lesser(2 * strip.last, m_.depth);
    run_tiles(strip, 1, sums);
  }

  const Matrix& m_;
  const Factor* rows_;
  const Index* offsets_;
  Span groups_;
  Format format_;
  int tiles_, height_, taller_;  // the first `taller_` tiles have one row more
  int tile_panels_;
  bool widens_;
  std::uintptr_t ahead_step_;
  Index strip_groups_;
};

// Fills `factors` with one operand of each of the patch's rows.
inline void prepare(const Matrix& m, const Patch& patch, const float* ProductRow::* operand, char*& scratch,
                    Factor* factors) {
  // Other cores wrote part of the rows. Asked for all at once, the pieces arrive in the time of one.
  const Index fetched = lesser(m.depth, 8192 / patch.count);
  for (Index i = 0; i < patch.count; ++i)
    for (Index k = 0; k < fetched; k += 16) __builtin_prefetch(patch.rows[i].*operand + k);
  for (Index i = 0; i < patch.count; ++i) factors[i] = factor_of(m, patch.rows[i].*operand, scratch);
}

}  // namespace
}  // namespace bigru
