// Products at small batches, where reading the weights is all the cost.
// One warp owns one output unit for a tile of lines, and sums in float32.
#pragma once

#include "arguments.h"

namespace bigru::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;
constexpr int kProductWarps = 4;

struct Float16 {
  unsigned short bits;
};
struct Bfloat16 {
  unsigned short bits;
};

__device__ inline float widen(float w) { return w; }
__device__ inline float widen(Float16 w) { return __half2float(__ushort_as_half(w.bits)); }
__device__ inline float widen(Bfloat16 w) { return __uint_as_float(static_cast<unsigned>(w.bits) << 16); }

// Aligned so that it loads in one instruction.
template <class T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};

template <class T>
__device__ inline bool starts_four(const T* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % sizeof(Four<T>) == 0;
}

__device__ inline float element(const Matrix& m, Index line, Index column) {
  return m.data[line * m.line_stride + column * m.column_stride];
}

__device__ inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }

__device__ inline float warp_sum(float x) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2) x += __shfl_xor_sync(kWholeWarp, x, offset);
  return x;
}

// Adds this lane's share of kRows x kLines dot products. Weight rows lie `row_gap` elements apart.
template <class W, int kRows, int kLines>
__device__ inline void accumulate(const W* weights, Index row_gap, const float* const (&lines)[kLines],
                                  Index column_stride, int columns, float (&sums)[kLines][kRows]) {
  const int lane = threadIdx.x % kWarp;
  bool by_fours = columns % 4 == 0 && column_stride == 1 && starts_four(weights);
#pragma unroll
  for (int l = 0; l < kLines; ++l) by_fours = by_fours && starts_four(lines[l]);

  if (by_fours) {
#pragma unroll 2
    for (int k = 4 * lane; k < columns; k += 4 * kWarp) {
      Four<W> w[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) w[r] = *reinterpret_cast<const Four<W>*>(weights + r * row_gap + k);
#pragma unroll
      for (int l = 0; l < kLines; ++l) {
        const Four<float> x = *reinterpret_cast<const Four<float>*>(lines[l] + k);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[l][r] = fmaf(widen(w[r].at[i]), x.at[i], sums[l][r]);
        }
      }
    }
    return;
  }
#pragma unroll 2
  for (int k = lane; k < columns; k += kWarp) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float w = widen(weights[r * row_gap + k]);
#pragma unroll
      for (int l = 0; l < kLines; ++l) sums[l][r] = fmaf(w, lines[l][k * column_stride], sums[l][r]);
    }
  }
}

__device__ inline Index unit_of_warp() { return Index{blockIdx.x} * kProductWarps + threadIdx.x / kWarp; }

// A tile that overhangs the batch repeats the last line, and stores nothing for the repeats.
template <int kLines>
__device__ inline Index line_of_tile(int l, Index lines) {
  const Index line = Index{blockIdx.y} * kLines + l;
  return line < lines ? line : lines - 1;
}

// Lane l finishes line l of the tile.
template <int kLines>
__device__ inline bool lane_has_line(Index lines) {
  const int lane = threadIdx.x % kWarp;
  return lane < kLines && Index{blockIdx.y} * kLines + lane < lines;
}

__device__ inline float activate(float x, Index activation) {
  if (activation == kRelu) return x < 0 ? 0.0f : x;  // keeps NaN
  if (activation == kTanh) return tanhf(x);
  return activation == kSigmoid ? sigmoid(x) : x;
}

template <class W, int kLines>
__global__ void linear_kernel(LinearArguments a) {
  const Index unit = unit_of_warp();
  if (unit >= a.outputs) return;
  const int lane = threadIdx.x % kWarp;
  const Index line = line_of_tile<kLines>(lane % kLines, a.lines);
  float result = element(a.addend, line, unit);

  const float* x[kLines];
  float sums[kLines][1] = {};
#pragma unroll
  for (int l = 0; l < kLines; ++l) x[l] = a.x.data + line_of_tile<kLines>(l, a.lines) * a.x.line_stride;
  const int columns = static_cast<int>(a.weights.columns);
  accumulate(static_cast<const W*>(a.weights.data) + unit * columns, 0, x, a.x.column_stride, columns, sums);
#pragma unroll
  for (int l = 0; l < kLines; ++l) {
    const float sum = warp_sum(sums[l][0]);
    if (lane == l) result += sum;
  }
  if (lane_has_line<kLines>(a.lines)) a.output[line * a.outputs + unit] = activate(result, a.activation);
}

}  // namespace bigru::cuda
