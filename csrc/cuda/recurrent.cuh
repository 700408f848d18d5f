// The GRU and the LSTM: a whole time step for small batches, and the gates alone for large ones.
#pragma once

#include "products.cuh"

namespace bigru::cuda {

constexpr int kGatesThreads = 256;

// Either cell folds the input's and the state's side of a unit's gates into four sums. Folding is linear, so
// a warp folds its lanes' shares before it adds them up.
using Sums = Four<float>;

// `store` writes a unit's new state, whose parts lie `part_gap` apart. `carried` is the old one's last part.
struct Gru {
  static constexpr int kGates = 3, kParts = 1;

  // The reset gate scales only the state's side of the candidate, so its two sides stay apart.
  __device__ static Sums fold(const float* given, const float* own) {
    return {{given[0] + own[0], given[1] + own[1], given[2], own[2]}};
  }
  __device__ static void store(const Sums& sums, float carried, float* state, Index /*part_gap*/) {
    const float candidate = tanhf(sums.at[2] + sigmoid(sums.at[0]) * sums.at[3]);
    state[0] = candidate + sigmoid(sums.at[1]) * (carried - candidate);
  }
};

struct Lstm {
  static constexpr int kGates = 4, kParts = 2;

  __device__ static Sums fold(const float* given, const float* own) {
    return {{given[0] + own[0], given[1] + own[1], given[2] + own[2], given[3] + own[3]}};
  }
  __device__ static void store(const Sums& sums, float carried, float* state, Index part_gap) {
    const float memory = sigmoid(sums.at[1]) * carried + sigmoid(sums.at[0]) * tanhf(sums.at[2]);
    state[0] = sigmoid(sums.at[3]) * tanhf(memory);
    state[part_gap] = memory;
  }
};

// Where one line of one direction stands after `step` steps. A line that has ended reads its first state.
template <class Cell>
struct Cursor {
  __device__ Cursor(const RecurrentArguments& a, Index line, Index direction, Index step) {
    const Index own = a.lengths ? a.lengths[line] : a.length, length = own < a.length ? own : a.length;
    const Index state_size = Cell::kParts * a.directions * a.width;
    is_live = step < length;
    place = line * a.length + (!is_live ? 0 : direction ? length - 1 - step : step);
    const float* state = step > 0 && is_live ? a.output + (direction ? place + 1 : place - 1) * state_size
                                             : a.state.data + line * a.state.line_stride;
    hidden = state + direction * a.weights.columns;
    carried = state + (Cell::kParts - 1) * a.directions * a.weights.columns + direction * a.width;
  }

  bool is_live;
  Index place;  // in [lines * length]
  const float *hidden, *carried;
};

// One time step: both products, the gates and the new state. `state` has a column stride of 1.
template <class Cell, class W, int kLines>
__global__ void recurrent_kernel(RecurrentArguments a, Index step) {
  const Index unit = unit_of_warp(), direction = blockIdx.z, width = a.width;
  if (unit >= width) return;
  const int lane = threadIdx.x % kWarp;
  const Cursor<Cell> mine(a, line_of_tile<kLines>(lane % kLines, a.lines), direction, step);
  const Index first = direction * Cell::kGates * width + unit;
  float gates[Cell::kGates], bias[Cell::kGates];
#pragma unroll
  for (int g = 0; g < Cell::kGates; ++g) {
    gates[g] = element(a.gates, mine.place, first + g * width);
    bias[g] = a.bias[first + g * width];
  }
  Sums sums = Cell::fold(gates, bias);
  const float carried = mine.carried[unit];

  const float* lines[kLines];
  float own[kLines][Cell::kGates] = {}, given[kLines][Cell::kGates] = {};
#pragma unroll
  for (int l = 0; l < kLines; ++l)
    lines[l] = Cursor<Cell>(a, line_of_tile<kLines>(l, a.lines), direction, step).hidden;
  const int hidden = static_cast<int>(a.weights.columns);
  accumulate(static_cast<const W*>(a.weights.data) + first * hidden, width * hidden, lines, 1, hidden, own);
  if (a.x.data) {
    const int columns = static_cast<int>(a.input_weights.columns);
#pragma unroll
    for (int l = 0; l < kLines; ++l) lines[l] = a.x.data + line_of_tile<kLines>(l, a.lines) * a.x.line_stride;
    accumulate(static_cast<const W*>(a.input_weights.data) + unit * columns, width * columns, lines,
               a.x.column_stride, columns, given);
  }
#pragma unroll
  for (int l = 0; l < kLines; ++l) {
    const Sums shares = Cell::fold(given[l], own[l]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = warp_sum(shares.at[i]);
      if (lane == l) sums.at[i] += sum;
    }
  }
  if (lane_has_line<kLines>(a.lines) && mine.is_live) {
    const Index part = a.directions * width;
    Cell::store(sums, carried, a.output + mine.place * Cell::kParts * part + direction * width + unit, part);
  }
}

// For large batches, after the two matrix products.
template <class Cell>
__global__ void gates_kernel(GatesArguments a) {
  const Index at = Index{blockIdx.x} * kGatesThreads + threadIdx.x;
  if (at >= a.lines * a.width) return;
  const Index line = at / a.width, unit = at % a.width;
  float given[Cell::kGates], own[Cell::kGates];
#pragma unroll
  for (int g = 0; g < Cell::kGates; ++g) {
    given[g] = element(a.given, line, g * a.width + unit);
    own[g] = element(a.own, line, g * a.width + unit);
  }
  float* state = a.output + line * Cell::kParts * a.width + unit;
  Cell::store(Cell::fold(given, own), element(a.carried, line, unit), state, a.width);
}

}  // namespace bigru::cuda
