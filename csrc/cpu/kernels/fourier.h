// One pass of a Stockham FFT. It sorts as it goes, so every load and store is of neighbouring values.
#pragma once

#include "cpu/kernels/simd.h"

namespace bigru {
namespace {

struct ComplexVec {
  Vec real, imag;

  BIGRU_INLINE ComplexVec operator+(ComplexVec other) const { return {real + other.real, imag + other.imag}; }
  BIGRU_INLINE ComplexVec operator-(ComplexVec other) const { return {real - other.real, imag - other.imag}; }
  BIGRU_INLINE ComplexVec times_minus_i() const { return {imag, -real}; }
};

void fourier_pass(const FourierPass& given) {
  const FourierPass pass = given;  // a copy, which no store can change
  for (Index p = 0; p < pass.groups; ++p) {
    each_vector(pass.run, [&](Index i, Index left) __attribute__((always_inline)) {
      const auto input = [&](Index j) {
        const Index at = (p + j * pass.groups) * pass.run + i;
        return ComplexVec{load_first(pass.in.real + at, left), load_first(pass.in.imag + at, left)};
      };
      const auto turned = [&](ComplexVec x, Index root) {
        const Vec c = splat(pass.roots.real[root * pass.root_step]),
                  s = splat(pass.roots.imag[root * pass.root_step]);
        return ComplexVec{mul_add(x.real, c, -(x.imag * s)), mul_add(x.real, s, x.imag * c)};
      };
      const auto output = [&](Index k, ComplexVec x) {
        const Index at = (p * pass.radix + k) * pass.run + i;
        if (k) x = turned(x, p * k);
        store_first(pass.out.real + at, left, x.real);
        store_first(pass.out.imag + at, left, x.imag);
      };
      if (pass.radix == 4) {
        const ComplexVec a = input(0), b = input(1), c = input(2), d = input(3);
        const ComplexVec odd = (b - d).times_minus_i();
        output(0, (a + c) + (b + d));
        output(1, (a - c) + odd);
        output(2, (a + c) - (b + d));
        output(3, (a - c) - odd);
        return;
      }
      for (Index k = 0; k < pass.radix; ++k) {
        ComplexVec sum = input(0);
        for (Index j = 1, power = k; j < pass.radix; ++j) {
          sum = sum + turned(input(j), power * pass.groups);
          power += power + k < pass.radix ? k : k - pass.radix;
        }
        output(k, sum);
      }
    });
  }
}

void interleave(const float* const* vectors, Index count, Index n, Index step, float* out) {
  Index j = 0;
  for (; step == 1 && count % kLanes == 0 && j + 4 <= n; j += 4) {
    for (Index v = 0; v < count; v += kLanes) {
      Vec columns[4];
      load_transposed(vectors + v, j, columns);
      for (int k = 0; k < 4; ++k) store(out + (j + k) * count + v, columns[k]);
    }
  }
  for (; j < n; ++j) {
    if (step == 0 && j > 0) {
      each_vector(count, [&](Index v, Index left) {
        store_first(out + j * count + v, left, load_first(out + v, left));
      });
    } else {
      for (Index v = 0; v < count; ++v) out[j * count + v] = vectors[v][j * step];
    }
  }
}

}  // namespace
}  // namespace bigru
