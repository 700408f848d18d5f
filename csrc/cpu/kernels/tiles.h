// The register tiles of a matrix product: a few lines times a few panels, in each weight format.
#pragma once

#if defined(__AVX2__) && !defined(__AVX512F__)
#include "cpu/kernels/int8_avx2.h"
#else
#include "cpu/kernels/int8.h"
#endif

namespace bigru {
namespace {

constexpr int kPanel = 3 * kLanes;
// A lone line takes several panels at once, to have enough independent sums in flight.
constexpr int kTilePanels = 4;

// The weights that one tile reads, and some that it fetches meanwhile for the tiles that follow.
// Pass it by reference: a copy waits until its fields have been stored, and so for the whole last tile.
struct Strip {
  Format format;
  const std::uint32_t* words;  // from group `first` on
  Index panel;
  Index first, last;  // groups; sums go on from where the groups before `first` left them
  std::uintptr_t ahead;
  std::uintptr_t ahead_step;
};

template <int Rows, int Panels>
struct Tile {
  static constexpr int kColumns = 3 * Panels;

  static BIGRU_INLINE Words word(const Matrix& m, const std::uint32_t* group, int column) {
    return load<Words>(group + column / 3 * m.groups * kPanel + column % 3 * kLanes);
  }

  // Tiles of few lines run at the speed of their own loads, and have none to spare.
  static BIGRU_INLINE void fetch_ahead(const Strip& strip, std::uintptr_t& ahead) {
    if constexpr (Rows >= 3) __builtin_prefetch(reinterpret_cast<void*>(ahead += strip.ahead_step), 0, 2);
  }

  template <class Decode>
  static BIGRU_INLINE void add_products(const Matrix& m, const std::uint32_t* group, const float* const* x,
                                        Index k, Vec (&sum)[Rows][kColumns], Decode decode) {
    BIGRU_UNROLL for (int p = 0; p < kColumns; p += 3) {
      const Vec w[3] = {decode(word(m, group, p)), decode(word(m, group, p + 1)),
                        decode(word(m, group, p + 2))};
      BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec value = splat(x[r][k]);
        BIGRU_UNROLL for (int c = 0; c < 3; ++c) sum[r][p + c] = mul_add(w[c], value, sum[r][p + c]);
      }
    }
  }

  template <Format kFormat>
  __attribute__((noinline)) static void floats(const Matrix& m, const Factor* lines, const Strip& strip,
                                               Vec* out) {
    std::uintptr_t ahead = strip.ahead;
    const float* x[Rows];
    Vec sum[Rows][kColumns];
    BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
      x[r] = static_cast<const float*>(lines[r].data);
      BIGRU_UNROLL for (int c = 0; c < kColumns; ++c) sum[r][c] = strip.first ? out[r * kColumns + c] : Vec{};
    }
    const std::uint32_t* group = strip.words;
    if constexpr (kFormat == Format::Float32) {
      for (Index k = strip.first; k < strip.last; ++k, group += kPanel) {
        add_products(m, group, x, k, sum, [](Words w) { return Vec(w); });
        fetch_ahead(strip, ahead);
      }
    } else {
      const auto low = [](Words w) { return Vec(w << 16); };
      const Index end = lesser(2 * strip.last, m.depth);
      for (Index k = 2 * strip.first; k + 1 < end; k += 2, group += kPanel) {
        add_products(m, group, x, k, sum, low);
        asm("" : "+r"(group));  // load the words again: holding them would spill the sums
        add_products(m, group, x, k + 1, sum, [](Words w) { return Vec(w & 0xffff0000u); });
        fetch_ahead(strip, ahead);
      }
      if (end % 2) add_products(m, group, x, end - 1, sum, low);
    }
    BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
      BIGRU_UNROLL for (int c = 0; c < kColumns; ++c) out[r * kColumns + c] = sum[r][c];
    }
  }

  // Always over all groups.
  __attribute__((noinline)) static void bytes(const Matrix& m, const Factor* lines, const Strip& strip,
                                              Vec* out) {
    std::uintptr_t ahead = strip.ahead;
    const char* x[Rows];
    Words sum[Rows][kColumns];
    BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
      x[r] = static_cast<const char*>(lines[r].data);
      BIGRU_UNROLL for (int c = 0; c < kColumns; ++c) sum[r][c] = Words{} - lines[r].excess;
    }
    const std::uint32_t* group = strip.words;
    for (Index at = 0, end = m.groups / kTurnGroups * kTurnBytes; at < end; at += kTurnBytes) {
      BIGRU_UNROLL for (int p = 0; p < Panels; ++p)
          add_turn(group + p * m.groups * kPanel, x, at, sum, 3 * p);
      BIGRU_UNROLL for (int g = 0; g < kTurnGroups; ++g, group += kPanel) fetch_ahead(strip, ahead);
    }
    const float* scales = m.scales + strip.panel * kPanel;
    BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
      const float scale = lines[r].scale;
      BIGRU_UNROLL for (int c = 0; c < kColumns; ++c) {
        out[r * kColumns + c] =
            __builtin_convertvector(Ints(sum[r][c]), Vec) * scale * load(scales + c * kLanes);
      }
    }
  }
};

constexpr int tile_panels(Index rows) {
  return rows == 1 ? kTilePanels : rows == 2 && kTileRows >= 4 ? 2 : 1;
}

// Runs the tile of this very shape.
template <int Rows = 1, int Panels = 1>
BIGRU_INLINE void run_tile(const Matrix& m, const Factor* lines, int rows, int panels, const Strip& strip,
                           Vec* sums) {
  if constexpr (Rows < kTileRows && Panels == 1) {
    if (rows > Rows) return run_tile<Rows + 1, 1>(m, lines, rows, panels, strip, sums);
  }
  if constexpr (Panels < tile_panels(Rows)) {
    if (panels > Panels) return run_tile<Rows, Panels + 1>(m, lines, rows, panels, strip, sums);
  }
  using Shape = Tile<Rows, Panels>;
  if (strip.format == Format::Float32) {
    Shape::template floats<Format::Float32>(m, lines, strip, sums);
  } else if (strip.format == Format::Bfloat16) {
    Shape::template floats<Format::Bfloat16>(m, lines, strip, sums);
  } else if constexpr (Rows <= kInt8Rows) {
    Shape::bytes(m, lines, strip, sums);
  }
}

// How `count` lines are multiplied by a matrix, a few panels at a time.
class Product {
 public:
  Product(const Matrix& m, const Factor* lines, Index count) : m_(m), lines_(lines) {
    const int most_rows = m.format == Format::Int8 ? kInt8Rows : kTileRows, total = static_cast<int>(count);
    tiles_ = (total + most_rows - 1) / most_rows;
    rows_ = total / tiles_;
    longer_ = total % tiles_;
    // A tile of four rows takes all of AVX2's registers, and has none left to decode bfloat16 with.
    widens_ = kTileRows == 4 && m.format == Format::Bfloat16 && count >= kTileRows;
    ahead_step_ = ((widens_ ? 2 : 4) * kPanel + tiles_ - 1) / tiles_;
    // Short tiles outrun the second-level cache, so they all share a strip that stays in the first.
    const bool in_strips =
        kTileRows < 8 && tiles_ > 1 && m.format != Format::Int8 && m.groups > 3 * kStripGroups / 2;
    strip_groups_ = widens_     ? kStripGroups / 2
                    : in_strips ? m.groups / (m.groups / kStripGroups) + 1
                                : m.groups;
  }

  // sums[count][panels][3], where panels is at most tile_panels(count).
  __attribute__((noinline)) void operator()(Index panel, int panels, Vec* sums) const {
    Index first = 0;
    do {
      const Index last = lesser(first + strip_groups_, m_.groups);
      const std::uint32_t* words = m_.words + (panel * m_.groups + first) * kPanel;
      const auto ahead = reinterpret_cast<std::uintptr_t>(words + (last - first) * kPanel);
      Strip strip{m_.format, words, panel, first, last, ahead, ahead_step_};
      if (widens_) {
        run_widened(strip, sums);
      } else {
        run_tiles(strip, panels, sums);
      }
      first = last;
    } while (first < m_.groups);
  }

 private:
  static constexpr Index kStripGroups = 16384 / (4 * kPanel);

  BIGRU_INLINE void run_tiles(Strip& strip, int panels, Vec* sums) const {
    for (int tile = 0, first = 0; tile < tiles_; ++tile) {
      const int rows = rows_ + (tile < longer_);
      run_tile(m_, lines_ + first, rows, panels, strip, sums + 3 * first);
      strip.ahead += ahead_step_ * (strip.last - strip.first);
      first += rows;
    }
  }

  // Turns one panel's strip of bfloat16 into float32, once for all the tiles.
  __attribute__((noinline)) void run_widened(const Strip& strip, Vec* sums) const {
    alignas(64) std::uint32_t floats[kStripGroups * kPanel];
    for (Index group = 0; group < strip.last - strip.first; ++group) {
      BIGRU_UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        const Words pairs = load<Words>(strip.words + group * kPanel + i);
        const Words low = pairs << 16, high = pairs & 0xffff0000u;
        __builtin_memcpy(floats + 2 * group * kPanel + i, &low, sizeof low);
        __builtin_memcpy(floats + (2 * group + 1) * kPanel + i, &high, sizeof high);
      }
    }
    Strip wide{Format::Float32, floats,     strip.panel, 2 * strip.first, lesser(2 * strip.last, m_.depth),
               strip.ahead,     ahead_step_};
    run_tiles(wide, 1, sums);
  }

  const Matrix& m_;
  const Factor* lines_;
  int tiles_, rows_, longer_;
  bool widens_;
  std::uintptr_t ahead_step_;
  Index strip_groups_;
};

}  // namespace
}  // namespace bigru
