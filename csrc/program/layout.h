// A program with one row's sizes filled in. This is where every access is proved to stay in its buffer.
#pragma once

#include "program/program.h"

namespace bigru {

// An operand in numbers, seen as `vectors` vectors along its last axis. A scalar is one vector of one value.
struct View {
  Space space;
  const float* constant;  // the array, in Space::Constant
  Index offset;           // from the start of the array or the space
  int rank;
  Index sizes[kMaxRank], strides[kMaxRank];
  Index vectors, width, step;

  Index count() const { return vectors * width; }
  std::span<const Index> shape() const { return {sizes, static_cast<std::size_t>(rank)}; }

  // The offset of entry i, counted in row-major order over the first `axes` axes.
  Index locate(Index i, int axes) const {
    if (axes <= 0 || i == 0) return 0;
    Index at = 0;
    for (int axis = axes - 1; axis > 0 && i; --axis) {
      at += i % sizes[axis] * strides[axis];
      i /= sizes[axis];
    }
    return at + i * strides[0];
  }
  Index vector(Index i) const { return locate(i, rank - 1); }

  // Sets `vectors`, `width` and `step` from the sizes and strides.
  void count_vectors() {
    vectors = 1;
    for (int axis = 0; axis + 1 < rank; ++axis) vectors *= sizes[axis];
    width = rank ? sizes[rank - 1] : 1;
    step = width > 1 && vectors ? strides[rank - 1] : 1;
  }
};

struct Resolved {
  bool fits = false;  // if not, a row that gets here has a SHAPE fault, and the rest is unset
  std::vector<View> views;
  float value = 0;          // of a Size
  Index parts = 0;          // independent pieces of an operation without weights
  Index scratch_bytes = 0;  // that each thread needs for it
  Index part_work = 0;      // as ThreadPool counts it
};

// Long vectors of a Map are cut into parts of this many values.
constexpr Index kMapPart = 1024;

// A part of an Fft is this many vectors.
constexpr Index kFourierPart = 16;

// Two buffers and three tables, of complex numbers, at up to four times the points.
constexpr Index fourier_scratch_floats(Index points, Index vectors) {
  return 2 * (4 * points + 16) * (2 * vectors + 3);
}

// Whether a Reduce adds whole columns, and whether a Matmul takes dot products.
inline bool reduces_columns(const View& x) { return x.step != 1; }
inline bool takes_dots(const View& b) { return b.strides[b.rank - 2] == 1 && (b.width == 1 || b.step != 1); }

struct Layout {
  // Symbols that are not yet bound are left out; what depends on them does not fit.
  Layout(const Program& program, std::span<const Index> symbols);

  Index floats(Space space) const { return totals[static_cast<int>(space)]; }
  const std::vector<View>& exposed(const Section& section, Role role) const {
    return instructions[section.exposed[static_cast<int>(role)]].views;
  }

  std::vector<Index> symbols;
  Index scratch_bytes = 0;  // the most of any instruction
  std::array<Index, kSpaces> totals{};
  std::vector<Resolved> instructions;  // of all sections, end to end
};

}  // namespace bigru
