// Discrete Fourier transforms of any length. Several vectors go through together, one in each lane.
#pragma once

#include "cpu/kernels/kernels.h"

namespace bigru {

class Fourier {
 public:
  // `scratch` has room for fourier_scratch_floats(points, most_vectors).
  Fourier(const Kernels& kernels, Index points, Index most_vectors, float* scratch);

  // Where to put the vectors: point j of vector v is at j * vectors + v.
  Complex input() const { return buffers_[0]; }

  // The sums of input * exp(-2 pi i j k / points), laid out as the input is.
  Complex transform(Index vectors) const;

 private:
  Complex passes(Complex from, Complex to, Index vectors) const;

  const Kernels& kernels_;
  Index points_;
  Index length_;  // of the passes: more than `points_` where that has a large prime factor
  Complex buffers_[2], roots_, chirp_{}, filter_{};
};

}  // namespace bigru
