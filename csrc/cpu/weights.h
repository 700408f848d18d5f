// Weights, repacked once into the panels that the kernels stream.
#pragma once

#include "cpu/memory.h"

namespace bigru {

// Past this depth an int8 sum could overflow 32 bits.
constexpr Index kMaxInt8Depth = 65536;

// To the nearest bfloat16, ties to even.
float round_to_bfloat16(float x);

// Rounds n finite values to [-127, 127] and returns the scale.
float quantize_weights(const float* values, Index n, std::int8_t* bytes);

class Packed {
 public:
  enum class Kind { Linear, Gates };

  // From row-major weight [width, depth], or [3 * width, depth] for Gates.
  // A matrix that int8 cannot hold (too deep, or not finite) stays float32.
  Packed(const Kernels& kernels, const float* weight, Index width, Index depth, Kind kind, Format format);

  const Matrix& matrix() const { return matrix_; }
  Index bytes() const { return words_.bytes() + scales_.bytes(); }

 private:
  Storage<std::uint32_t> words_;
  Storage<float> scales_;
  Matrix matrix_;
};

}  // namespace bigru
