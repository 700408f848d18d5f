// Weights, repacked once into the panels that the kernels stream.
#pragma once

#include <functional>

#include "cpu/memory.h"

namespace bigru {

// Past this depth an int8 sum could overflow 32 bits.
constexpr Index kMaxInt8Depth = 65536;

// On small pages, weights that nearly fill a core's cache fall unevenly on its sets.
constexpr Index kWorthHugePages = kHugePage / 4;

// To the nearest bfloat16, ties to even.
float round_to_bfloat16(float x);

// Rounds n finite values to [-127, 127] and returns the scale.
float quantize_weights(const float* values, Index n, std::int8_t* bytes);

// Whether the kernels round a row before they multiply it by such a matrix.
constexpr bool rounds_inputs(Format format) {
  return format == Format::Int8 || format == Format::Bfloat16Dot || format == Format::Bfloat16Pairs;
}

// Bfloat16Pairs where the processor has the instruction and it pays, otherwise Bfloat16Dot.
Format fastest_bfloat16_dot(const Kernels& kernels);

// A matrix of `gates * width` rows of `depth` weights. A linear layer has one gate.
class Packed {
 public:
  struct Shape {
    Index width, depth;
    int gates = 1;
  };

  // Only works out the layout. A matrix that int8 cannot hold (too deep, or not finite) stays float32.
  Packed(const Kernels& kernels, Shape shape, Format format, bool finite);
  // Packs a row-major matrix, in memory of its own.
  Packed(const Kernels& kernels, Shape shape, Format format, const float* weight);

  // Packs row(i) for each i, into word_count() words that outlive this, or with null into memory of its own.
  void fill(std::uint32_t* words, const std::function<const float*(Index)>& row);
  // Gives the row-major matrix back, and returns its size. Only for float32.
  Index unpack(float* weight) const;

  const Matrix& matrix() const { return matrix_; }
  Index word_count() const { return matrix_.panels * matrix_.groups * 3 * kernels_.lanes; }
  Index bytes() const { return word_count() * Index{sizeof(std::uint32_t)} + scales_.bytes(); }

 private:
  // The row of the source that a lane of a vector holds, or -1.
  Index source_row(Index vector, Index lane) const;
  Index first_word(Index vector) const;

  const Kernels& kernels_;
  int gates_;
  Storage<std::uint32_t> own_words_;
  Storage<float> scales_;
  Matrix matrix_;
};

bool all_finite(const float* values, Index n);

}  // namespace bigru
