// The register tiles of a matrix product: a few rows times a few vectors of outputs, in each weight format.
#pragma once

#include "cpu/kernels/bfloat16.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#include "cpu/kernels/int8_avx2.h"
#else
#include "cpu/kernels/int8.h"
#endif

namespace bigru {
namespace {

constexpr int kPanel = 3 * kLanes;
// A lone row takes several panels at once, to have enough independent sums in flight.
constexpr int kTilePanels = 4;

// The weights that one tile reads, and some that it fetches meanwhile for the tiles that follow.
// Pass it by reference: a copy waits until its fields have been stored, and so for the whole last tile.
struct Strip {
  Format format;
  const std::uint32_t* words;  // from group `first` on
  Index panel;
  Index first, last;     // groups
  bool adds;             // to the sums that are there
  Index pitch;           // from one row's sums to the next's
  const Index* offsets;  // where each input lies in its row, or null if they lie in order
  std::uintptr_t ahead;
  std::uintptr_t ahead_step;
  Index split;  // if it is before `last`, float32 groups from here on are summed apart, and then added
};

// One group of a vector, counted from the first vector of the panel that `group` lies in.
BIGRU_INLINE Words weight_word(const Matrix& m, const std::uint32_t* group, int vector) {
  return load<Words>(group + vector / 3 * m.groups * kPanel + vector % 3 * kLanes);
}

template <int Rows, int Columns>
struct Tile {
  // Tiles of few rows run at the speed of their own loads, and have none to spare.
  static BIGRU_INLINE void fetch_ahead(const Strip& strip, std::uintptr_t& ahead) {
    if constexpr (Rows >= 3) __builtin_prefetch(reinterpret_cast<void*>(ahead += strip.ahead_step), 0, 2);
  }

  // Takes word k of each row into the sums, by add(sum, decode(weights), the place of that word).
  template <class Decode, class Add>
  static BIGRU_INLINE void add_products(const Matrix& m, const std::uint32_t* group, const float* const* x,
                                        Index k, Vec (&sum)[Rows][Columns], Decode decode, Add add) {
    // Two rows hold their inputs instead. Holding both would take more than AVX2's 16 registers.
    constexpr int kHeld = Rows == 2 ? 1 : lesser(Columns, 3);
    BIGRU_UNROLL for (int p = 0; p < Columns; p += kHeld) {
      Vec w[kHeld];
      BIGRU_UNROLL for (int c = 0; c < kHeld; ++c) w[c] = decode(weight_word(m, group, p + c));
      BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
        BIGRU_UNROLL for (int c = 0; c < kHeld; ++c) sum[r][p + c] = add(sum[r][p + c], w[c], x[r] + k);
      }
    }
  }

  template <Format kFormat, bool kScattered = false>
  __attribute__((noinline)) static void floats(const Matrix& m, const Factor* rows, const Strip& strip,
                                               Vec* out) {
    std::uintptr_t ahead = strip.ahead;
    const Index pitch = strip.pitch;
    const float* x[Rows];
    Vec sum[Rows][Columns];
    BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
      x[r] = static_cast<const float*>(rows[r].data);
      BIGRU_UNROLL for (int c = 0; c < Columns; ++c) sum[r][c] = Vec{};
    }
    const auto each_sum = [&](auto body) __attribute__((always_inline)) {
      BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
        BIGRU_UNROLL for (int c = 0; c < Columns; ++c) body(sum[r][c], out[r * pitch + c]);
      }
    };
    if (strip.adds) each_sum([](Vec& own, Vec& stored) { own = stored; });
    const auto as_stored = [](Words w) { return Vec(w); };
    const auto add_float = [](Vec sum, Vec w, const float* at) { return mul_add(w, splat(*at), sum); };
    const auto add_pair = [](Vec sum, Vec w, const float* at) {
      return dot_pairs(sum, Words(w), Words{} + load<std::uint32_t>(at));
    };
    const auto place = [&](Index k) { return kScattered ? strip.offsets[k] : k; };
    const std::uint32_t* group = strip.words;
    if constexpr (kFormat == Format::Bfloat16) {
      const auto earlier = [](Words w) { return earlier_of(w); };
      const Index end = lesser(2 * strip.last, m.depth);
      for (Index k = 2 * strip.first; k + 1 < end; k += 2, group += kPanel) {
        add_products(m, group, x, place(k), sum, earlier, add_float);
        asm("" : "+r"(group));  // load the words again: holding them would spill the sums
        add_products(m, group, x, place(k + 1), sum, [](Words w) { return later_of(w); }, add_float);
        fetch_ahead(strip, ahead);
      }
      if (end % 2) add_products(m, group, x, place(end - 1), sum, earlier, add_float);
    } else {
      const auto add_groups = [&](Index first, Index last) __attribute__((always_inline)) {
        BIGRU_UNROLL_TWICE for (Index k = first; k < last; ++k, group += kPanel) {
          if constexpr (kFormat == Format::Bfloat16Pairs) {
            add_products(m, group, x, k, sum, as_stored, add_pair);
          } else {
            add_products(m, group, x, place(k), sum, as_stored, add_float);
          }
          fetch_ahead(strip, ahead);
        }
      };
      const bool is_split = kFormat == Format::Float32 && !kScattered && strip.split < strip.last;
      add_groups(strip.first, is_split ? strip.split : strip.last);
      if (is_split) {
        each_sum([](Vec& own, Vec& stored) { stored = own, own = Vec{}; });
        add_groups(strip.split, strip.last);
        asm("" ::: "memory");  // load the stored sums again: holding them would spill these
        each_sum([](Vec& own, Vec& stored) { own += stored; });
      }
    }
    each_sum([](Vec& own, Vec& stored) { stored = own; });
  }

  // Always over all groups.
  __attribute__((noinline)) static void bytes(const Matrix& m, const Factor* rows, const Strip& strip,
                                              Vec* out) {
    std::uintptr_t ahead = strip.ahead;
    const char* x[Rows];
    Words sum[Rows][Columns];
    BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
      x[r] = static_cast<const char*>(rows[r].data);
      BIGRU_UNROLL for (int c = 0; c < Columns; ++c) sum[r][c] = Words{} - rows[r].excess;
    }
    const std::uint32_t* group = strip.words;
    for (Index at = 0, end = m.groups / kTurnGroups * kTurnBytes; at < end; at += kTurnBytes) {
      BIGRU_UNROLL for (int p = 0; p < Columns / 3; ++p)
          add_turn(group + p * m.groups * kPanel, x, at, sum, 3 * p);
      BIGRU_UNROLL for (int g = 0; g < kTurnGroups; ++g, group += kPanel) fetch_ahead(strip, ahead);
    }
    const float* scales = m.scales + strip.panel * kPanel;
    const Index pitch = strip.pitch;
    const bool adds = strip.adds;
    BIGRU_UNROLL for (int r = 0; r < Rows; ++r) {
      const float scale = rows[r].scale;
      BIGRU_UNROLL for (int c = 0; c < Columns; ++c) {
        const Vec product = __builtin_convertvector(Ints(sum[r][c]), Vec) * scale * load(scales + c * kLanes);
        out[r * pitch + c] = adds ? out[r * pitch + c] + product : product;
      }
    }
  }
};

constexpr int most_panels(Index rows) {
  return rows == 1 ? kTilePanels : rows == 2 && kTileRows >= 4 ? 2 : 1;
}

// Runs the tile of this very shape.
template <int Rows = 1, int Panels = 1>
BIGRU_INLINE void run_tile(const Matrix& m, const Factor* x, int rows, int panels, const Strip& strip,
                           Vec* sums) {
  if constexpr (Rows < kTileRows && Panels == 1) {
    if (rows > Rows) return run_tile<Rows + 1, 1>(m, x, rows, panels, strip, sums);
  }
  if constexpr (Panels < most_panels(Rows)) {
    if (panels > Panels) return run_tile<Rows, Panels + 1>(m, x, rows, panels, strip, sums);
  }
  using Shape = Tile<Rows, 3 * Panels>;
  if (strip.format == Format::Float32) {
    Shape::template floats<Format::Float32>(m, x, strip, sums);
  } else if (strip.format == Format::Bfloat16) {
    Shape::template floats<Format::Bfloat16>(m, x, strip, sums);
  } else if (strip.format == Format::Int8) {
    if constexpr (Rows <= kInt8Rows) Shape::bytes(m, x, strip, sums);
  } else if constexpr (kHasBfloat16Pairs) {
    Shape::template floats<Format::Bfloat16Pairs>(m, x, strip, sums);
  }
}

// Tiles of the full height have two more abilities, which only large products need: they can leave out the
// unused vectors of a matrix's last panel, and read float32 inputs where they lie.
template <int Columns = 3>
BIGRU_INLINE void run_full_tile(const Matrix& m, const Factor* x, int columns, const Strip& strip,
                                Vec* sums) {
  if constexpr (Columns > 1) {
    if (columns < Columns) return run_full_tile<Columns - 1>(m, x, columns, strip, sums);
  }
  using Shape = Tile<kTileRows, Columns>;
  if (strip.offsets && strip.format == Format::Bfloat16) {
    Shape::template floats<Format::Bfloat16, true>(m, x, strip, sums);
  } else if (strip.offsets) {
    Shape::template floats<Format::Float32, true>(m, x, strip, sums);
  } else if (strip.format == Format::Float32) {
    Shape::template floats<Format::Float32>(m, x, strip, sums);
  } else if constexpr (kHasBfloat16Pairs) {
    Shape::template floats<Format::Bfloat16Pairs>(m, x, strip, sums);
  }
}

}  // namespace
}  // namespace bigru
