// Linear layers and recurrent cells. A block copies some lines' inputs to shared memory, and multiplies them
// by its part of the weights. That part is the same at every step, so it stays in the multiprocessor's own
// cache. A warp's task is four sums for a tile of lines: four units of a linear layer, or the gates of one
// unit.
#pragma once

#include <type_traits>

#include "../recurrent.cuh"
#include "dataflow.cuh"

namespace bigru::cuda {

constexpr int kWideTile = 8;

__device__ inline int padded(int depth) { return (depth + 3) & ~3; }

// Fills in the Line of each item from `first` on. The last threads do it, since they seldom stage anything.
__device__ inline void describe_lines(int place, int step, int first, int count) {
  const int task = kThreads - 1 - threadIdx.x, part = task % 8;
  if (task >= 8 * count || part > kHidden) return;
  const Item item(place, step, first + task / 8, false);
  Line& line = shared().lines[task / 8];
  if (part == kHidden)
    line.turns = item.is_inside ? item.own->count : 0;
  else
    line.parts[part] = item.vector(part);
}

// Copies `count` values, and then zeros up to `end`.
template <int kLoads>
__device__ inline void stage(Vector from, int count, int end, int member, int team, float* staged) {
#pragma unroll 1
  for (int first = member; first < end; first += kLoads * team) {
    float values[kLoads];
    await(from, first, team, count, values);
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      if (first + i * team < end) staged[first + i * team] = values[i];
  }
}

template <int kRows>
struct Task {
  int rows[kRows];  // of the weights
  bool is_fleeting;
  int pitch;  // between staged lines, in fours
};

// Adds kChunks fours of each row's products with a tile of lines, and moves on.
// The last row's go to the sums at `kLast`, since a GRU keeps the two sides of its candidate apart.
template <int kChunks, int kLast, class W, int kRows, int N>
__device__ inline void multiply_chunks(const Four<W>* (&rows)[kRows], const Four<float>*& x,
                                       const Task<kRows>& task, float (&sums)[N]) {
  Four<W> w[kChunks][kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) w[c][r] = load_constant(rows[r] + c * kWarp, task.is_fleeting);
    rows[r] += kChunks * kWarp;
  }
#pragma unroll
  for (int c = 0; c < kChunks; ++c, x += kWarp) {
#pragma unroll
    for (int l = 0; l < N / 4; ++l) {
      const Four<float> values = x[l * task.pitch];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float& sum = sums[4 * l + (r == kRows - 1 ? kLast : r)];
#pragma unroll
        for (int i = 0; i < 4; ++i) sum = fmaf(widen(w[c][r].at[i]), values.at[i], sum);
      }
    }
  }
}

// Adds this lane's share of the task's dot products.
template <class W, int kLast, int kRows, int N>
__device__ inline void multiply(const Factor& factor, const Task<kRows>& task, const float* staged,
                                float (&sums)[N]) {
  const unsigned fours = padded(factor.depth) / 4, lane = threadIdx.x % kWarp;
  const Four<W>* rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    rows[r] = static_cast<const Four<W>*>(factor.data) + (task.rows[r] * fours + lane);
  const Four<float>* x = reinterpret_cast<const Four<float>*>(staged) + lane;
  int left = fours - lane;
  if constexpr (N == 4) {
#pragma unroll 1
    for (; left > kWarp; left -= 2 * kWarp) multiply_chunks<2, kLast>(rows, x, task, sums);
  }
#pragma unroll 1
  for (; left > 0; left -= kWarp) multiply_chunks<1, kLast>(rows, x, task, sums);
}

// The warp's total of `sums[lane % N]`. Lanes trade halves, which takes fewer shuffles than N sums would.
template <int N, int kOffset = kWarp / 2>
__device__ inline float own_total(float (&sums)[N]) {
  const bool is_upper = threadIdx.x & kOffset;
#pragma unroll
  for (int i = 0; i < (kOffset < N ? kOffset : N); ++i) {
    if constexpr (kOffset < N) {
      const float kept = is_upper ? sums[i + kOffset] : sums[i];
      const float given = is_upper ? sums[i] : sums[i + kOffset];
      sums[i] = kept + __shfl_xor_sync(kWholeWarp, given, kOffset);
    } else {
      sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], kOffset);
    }
  }
  if constexpr (kOffset > 1)
    return own_total<N, kOffset / 2>(sums);
  else
    return sums[0];
}

// Lane 4 * l + g finishes sum g of line l. A GRU's are those of `Gru::fold`.
template <Op kOp, class W, int kLines>
struct Layer {
  static constexpr int kRows = kOp == kGru ? 3 : 4;

  __device__ explicit Layer(const Instruction& layer)
      : hidden(layer.factors[0]),
        input(layer.factors[1]),
        biases(layer.bias),
        units(layer.sizes[3]),
        activation(layer.function),
        cached_tasks(layer.share.cached_tasks),
        pitch(padded(hidden.depth) + padded(input.depth)) {}

  __device__ int row_of(int task, int r) const {
    return kOp == kLinear ? min(4 * task + r, units - 1) : r * units + task;
  }

  __device__ void run(int number, int turn, const Line& line, const float* staged) const {
    const int g = threadIdx.x % 4;
    const bool is_live = threadIdx.x % kWarp < 4 * kLines && turn < line.turns;
    const bool finishes = is_live && (kOp == kLinear ? 4 * number + g < units : g == 0);
    const bool is_own_side = kOp == kGru && g == 3;
    const int row = row_of(number, g - is_own_side), unit = kOp == kLinear ? row : number;
    const Part carrier = turn == 0 ? kCarried : kOp == kLstm ? kMemory : kOutput;
    const float* const addends = line.parts[kAddend].at(row, turn);
    const float* const states = line.parts[carrier].at(unit, turn - 1);
    float* const output = line.parts[kOutput].at(unit, turn);
    float* const memory = line.parts[kMemory].at(unit, turn);
    // These loads are under way during the products.
    const float addend = is_live && !is_own_side ? peek(addends) : 0;
    const float carried = kOp != kLinear && finishes ? peek(states) : 0;
    const float bias = biases && !(kOp == kGru && g == 2) ? __ldg(biases + row) : 0;

    Task<kRows> task{{}, kOp == kLinear && kLines == 1 && number >= cached_tasks, pitch / 4};
#pragma unroll
    for (int r = 0; r < kRows; ++r) task.rows[r] = row_of(number, r);
    float sums[4 * kLines] = {};
    if (kOp != kLinear || hidden.depth) multiply<W, 3>(hidden, task, staged, sums);
    if (input.depth) multiply<W, kRows - 1>(input, task, staged + padded(hidden.depth), sums);
    const float total = own_total(sums) + bias + await(addends, addend);
    if constexpr (kOp == kLinear) {
      if (finishes) post(output, activate(total, activation));
    } else {
      const Sums gates{{total, __shfl_xor_sync(kWholeWarp, total, 1), __shfl_xor_sync(kWholeWarp, total, 2),
                        __shfl_xor_sync(kWholeWarp, total, 3)}};
      if (!finishes) return;
      float state[2];
      std::conditional_t<kOp == kGru, Gru, Lstm>::store(gates, await(states, carried), state, 1);
      post(output, state[0]);
      if (kOp == kLstm) post(memory, state[1]);
    }
  }

  Factor hidden, input;
  const float* biases;
  int units, activation, cached_tasks, pitch;
};

template <Op kOp, class W, int kLines>
__device__ __forceinline__ void run_layer(int place, int step) {
  constexpr int kLoads = kLines == 1 ? 2 : 8;
  const Layer<kOp, W, kLines> layer(shared().instructions()[place]);
  const Share share = shared().instructions()[place].share;
  const int team = 1 << share.team_bits, member = threadIdx.x & (team - 1);
  const int own_line = threadIdx.x >> share.team_bits;
  const int at_once = kThreads >> share.team_bits, tile_bits = 31 - __clz(at_once / kLines);
  const unsigned block = blockIdx.x - share.first_block, unit_groups = share.unit_groups;
  const unsigned warp = threadIdx.x / kWarp;
  const int first_line = (warp & ((1 << tile_bits) - 1)) * kLines;
  const int first_task = (warp >> tile_bits) * unit_groups + block % unit_groups;
  const int tasks = kOp == kLinear ? padded(layer.units) / 4 : layer.units;
  const int task_gap = (kThreads / kWarp >> tile_bits) * unit_groups;
  float* const staged = shared().staged();
  const Line& line = shared().lines[first_line + threadIdx.x / 4 % kLines];

#pragma unroll 1
  for (int first = block / unit_groups * at_once; first < share.items * shared().arguments.rows;
       first += share.line_gap) {
    describe_lines(place, step, first, at_once);
    const Item item(place, step, first + own_line, false);
    const int turns = item.is_inside ? item.own->count : 0;
    float* const target = staged + own_line * layer.pitch;
    const int split = item.own->split, hidden = layer.hidden.depth, input = layer.input.depth;
#pragma unroll 1
    for (int part = kHidden; turns && part <= (split ? kInputTail : kInput); ++part) {
      const int count = part == kHidden ? hidden : part == kInputTail ? input - split : split ? split : input;
      const int begin = part == kHidden ? 0 : padded(hidden) + (part == kInputTail ? split : 0);
      const int end = part == kInput && split ? split : padded(begin + count) - begin;
      // The tail begins with the last threads, so that two short parts are awaited at once.
      const int own = part == kInputTail ? team - 1 - member : member;
      if (own < end) stage<kLoads>(item.vector(part), count, end, own, team, target + begin);
    }
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      __syncthreads();
#pragma unroll 1
      for (int task = first_task; task < tasks; task += task_gap)
        layer.run(task, turn, line, staged + first_line * layer.pitch);
      // After its first position, a sequence's state is what it gave for the one before.
      Vector state = shared().lines[own_line].parts[kOutput];
      state.data = state.at(0, turn);
      __syncthreads();
      if (turn + 1 == share.turns) break;
      if (turn + 1 < turns) stage<kLoads>(state, hidden, hidden, member, team, target);
    }
  }
}

template <class W, int kLines>
__device__ __forceinline__ void run_layer(int op, int place, int step) {
  if (op == kLinear)
    run_layer<kLinear, W, kLines>(place, step);
  else if (op == kGru)
    run_layer<kGru, W, kLines>(place, step);
  else
    run_layer<kLstm, W, kLines>(place, step);
}

// Both of its matrices have the same type.
template <int kLines>
__device__ __forceinline__ void run_layer(const Instruction& layer, int place, int step) {
  const int type = layer.factors[layer.factors[0].depth == 0].type;
  if (type == kFloat32)
    run_layer<float, kLines>(layer.op, place, step);
  else if (type == kFloat16)
    run_layer<Float16, kLines>(layer.op, place, step);
  else
    run_layer<Bfloat16, kLines>(layer.op, place, step);
}

}  // namespace bigru::cuda
