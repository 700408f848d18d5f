#include "cpu/fourier.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

namespace bigru {
namespace {

// A pass costs its radix for each point. Beyond this, Bluestein's convolution is cheaper.
constexpr Index kLargestRadix = 31;

// 0 where n has only larger factors.
Index next_radix(Index n) {
  if (n % 4 == 0) return 4;
  for (Index radix = 2; radix <= kLargestRadix; ++radix)
    if (n % radix == 0) return radix;
  return 0;
}

Index length_for(Index points) {
  Index rest = points;
  while (const Index radix = next_radix(rest)) rest /= radix;
  return rest == 1 ? points : static_cast<Index>(std::bit_ceil(static_cast<std::size_t>(2 * points - 1)));
}

// Multiplies each of the vectors' first n points by that point's factor.
void scale(Complex x, Complex factors, Index n, Index vectors) {
  for (Index j = 0; j < n; ++j) {
    const float c = factors.real[j], s = factors.imag[j];
    for (Index at = j * vectors; at < (j + 1) * vectors; ++at) {
      const float real = x.real[at], imag = x.imag[at];
      x.real[at] = real * c - imag * s;
      x.imag[at] = real * s + imag * c;
    }
  }
}

}  // namespace

Fourier::Fourier(const Kernels& kernels, Index points, Index most_vectors, float* scratch)
    : kernels_(kernels), points_(points), length_(length_for(points)) {
  const auto take = [&](Index n) {
    n += 16;  // so that the arrays do not all fall in the same cache sets
    return Complex{std::exchange(scratch, scratch + n), std::exchange(scratch, scratch + n)};
  };
  for (Complex& buffer : buffers_) buffer = take(length_ * most_vectors);
  roots_ = take(length_);
  // By repeated turning, whose drift in float64 stays far below the rounding to float32.
  const double angle = -2 * std::numbers::pi / static_cast<double>(length_);
  const double step_c = std::cos(angle), step_s = std::sin(angle);
  double c = 1, s = 0;
  for (Index j = 0; j < length_; ++j) {
    roots_.real[j] = static_cast<float>(c);
    roots_.imag[j] = static_cast<float>(s);
    s = std::exchange(c, c * step_c - s * step_s) * step_s + s * step_c;
  }
  if (length_ == points) return;

  // j k = (j^2 + k^2 - (k - j)^2) / 2, so the transform is a convolution with a chirp.
  chirp_ = take(points);
  filter_ = take(length_);
  const Complex kernel = buffers_[0];
  for (float* part : {kernel.real, kernel.imag}) std::fill_n(part, length_, 0.0f);
  for (Index j = 0; j < points; ++j) {
    const double turn =
        std::numbers::pi * static_cast<double>(j * j % (2 * points)) / static_cast<double>(points);
    chirp_.real[j] = static_cast<float>(std::cos(turn));
    chirp_.imag[j] = static_cast<float>(-std::sin(turn));
    for (Index at : {j, (length_ - j) % length_}) {
      kernel.real[at] = chirp_.real[j] / static_cast<float>(length_);
      kernel.imag[at] = -chirp_.imag[j] / static_cast<float>(length_);
    }
  }
  const Complex spectrum = passes(kernel, buffers_[1], 1);
  std::copy_n(spectrum.real, length_, filter_.real);
  std::copy_n(spectrum.imag, length_, filter_.imag);
}

Complex Fourier::passes(Complex from, Complex to, Index vectors) const {
  for (Index done = 1; done < length_; std::swap(from, to)) {
    const Index radix = next_radix(length_ / done);
    kernels_.fourier_pass({radix, length_ / done / radix, done * vectors, from, to, roots_, done});
    done *= radix;
  }
  return from;
}

Complex Fourier::transform(Index vectors) const {
  const auto [input, spare] = buffers_;
  if (length_ == points_) return passes(input, spare, vectors);
  scale(input, chirp_, points_, vectors);
  for (float* part : {input.real, input.imag})
    std::fill(part + points_ * vectors, part + length_ * vectors, 0.0f);
  const Complex spectrum = passes(input, spare, vectors);
  scale(spectrum, filter_, length_, vectors);
  const Complex result =
      passes(spectrum.swapped(), spectrum.real == input.real ? spare : input, vectors).swapped();
  scale(result, chirp_, points_, vectors);
  return result;
}

}  // namespace bigru
