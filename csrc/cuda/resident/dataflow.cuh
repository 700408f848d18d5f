// How blocks pass values without barriers. Memory is poisoned first, and each place is then written once. So
// a reader that finds anything but poison has the value, in whatever order the writes become visible.
//
// A lone warp takes several cycles an instruction, so the length of the code between a value's arrival and
// the next `post` is what counts here. Loops are not unrolled unless that hides a load.
#pragma once

#include "../selection.cuh"
#include "program.h"

namespace bigru::cuda {

constexpr unsigned kPoison = 0xFFFFFFFFu, kPlainNan = 0x7FFFFFFFu;
constexpr int kMostPolls = 1 << 25;  // some ten seconds
constexpr int kMostStagedLines = 64;

// Evenly spaced values, which move on with each position of a sequence.
struct alignas(16) Vector {
  __device__ float* at(int index, int turn = 0) const { return data + (index * stride + turn * turn_stride); }

  float* data;
  int stride, turn_stride;
};

struct Line {
  Vector parts[kHidden];
  int turns;  // 0 where the line is padding
};

// A block's shared memory. The first layout's instructions follow it, and then the staged lines.
struct alignas(16) Shared {
  __device__ Instruction* instructions() { return reinterpret_cast<Instruction*>(this + 1); }
  __device__ float* staged() { return reinterpret_cast<float*>(instructions() + arguments.ends[2]); }

  ResidentArguments arguments;
  union {
    Board board;
    Line lines[kMostStagedLines];
  };
};
static_assert(sizeof(Shared) <= 15 << 10);  // as bigru_rt/_backends/resident/shares.py counts on

__device__ inline Shared& shared() { return *static_cast<Shared*>(shared_memory()); }

__device__ inline bool is_poison(float x) { return __float_as_uint(x) == kPoison; }

__device__ inline void post(float* to, float value) {
  store_now(to, is_poison(value) ? kPlainNan : __float_as_uint(value));
}

__device__ inline float peek(const float* from) { return __uint_as_float(load_fresh(from)); }

// Loads those of the values that are poison, from places that lie `gap` apart, until none is.
template <int N>
__device__ inline void settle(const float* from, int gap, float (&values)[N]) {
  int polls = kMostPolls;
  bool is_missing;
#pragma unroll 1
  do {
    let_others_run(polls < kMostPolls);
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (is_poison(values[i])) values[i] = peek(from + i * gap);
    is_missing = false;
#pragma unroll
    for (float value : values) is_missing |= is_poison(value);
  } while (is_missing && --polls);
  if (is_missing) store_now(&shared().arguments.status->has_stalled, 1);
}

// The values `first`, `first + gap` and so on. Those from `end` on are 0.
template <int N>
__device__ inline void await(Vector from, int first, int gap, int end, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = __uint_as_float(first + i * gap < end ? kPoison : 0);
  settle(from.at(first), gap * from.stride, values);
}

// `found` is what a `peek` gave.
__device__ inline float await(const float* from, float found) {
  float value[1] = {found};
  if (is_poison(found)) settle(from, 0, value);
  return value[0];
}

__device__ inline float await(const float* from) { return await(from, __uint_as_float(kPoison)); }

__device__ inline float* token_of(int row, int step) {
  const ResidentArguments& a = shared().arguments;
  return a.areas + (step * a.area_size + row);
}

__device__ inline float* is_running(int row, int step) {
  return token_of(row, step) + shared().arguments.rows;
}

// A row that has ended is still computed, and nothing that happens to it counts.
__device__ __noinline__ inline void fault(int row, int step) {
  if (step == 0 || await(is_running(row, step)) != 0) store_now(&shared().arguments.status->is_faulted, 1);
}

// A row, and a place in an instruction's first three axes. `step` counts from this launch's first.
struct Item {
  // `index` counts through the rows, which have `Share::items` each. An item has `width` numbers.
  __device__ Item(int place, int step, unsigned index, bool has_width) : step(step) {
    const ResidentArguments& a = shared().arguments;
    own = shared().instructions() + place;
    if (const unsigned each = own->share.items; a.rows > 1) {
      row = min(index / each, a.rows - 1u);
      index -= row * each;
      if (const int layout = a.layouts[row]) own = a.table + (layout * a.ends[2] + place);
    }
    const auto split = [&](unsigned size) {
      const unsigned whole = index;
      index = whole < size ? 0 : whole / size;
      return static_cast<int>(whole - index * size);
    };
    if (has_width) column = split(own->sizes[3]);
    i2 = split(own->sizes[2]);
    if (index) i1 = split(own->sizes[1]);
    i0 = index;
    is_inside = i0 < own->sizes[0];
  }

  // It waits for the token, if the operand follows that.
  __device__ Vector vector(int operand) const {
    const Operand x = own->operands[operand];
    int offset =
        step * x.step_stride + row * x.row_stride + i0 * x.strides[0] + i1 * x.strides[1] + i2 * x.strides[2];
    if (x.token_stride) offset += static_cast<int>(await(token_of(row, step))) * x.token_stride;
    return {x.data + offset, x.strides[3], x.turn_stride};
  }

  const Instruction* own;
  int step, row = 0, i0, i1 = 0, i2, column = 0;
  bool is_inside;
};

}  // namespace bigru::cuda
