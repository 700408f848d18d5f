// The operations without weights. A thread computes one element, or a team of threads one vector's result.
#pragma once

#include "../../program/function.h"
#include "dataflow.cuh"

namespace bigru::cuda {

// These two keep NaN, as PyTorch does.
__device__ inline float greater(float a, float b) { return a > b || a != a ? a : b; }
__device__ inline float lesser(float a, float b) { return a < b || a != a ? a : b; }

__device__ inline float apply(Function function, float a, float b, float c) {
  switch (function) {
      // clang-format off
    case Function::Copy: return a;
    case Function::Neg: return -a;
    case Function::Abs: return fabsf(a);
    case Function::Exp: return expf(a);
    case Function::Expm1: return expm1f(a);
    case Function::Log: return logf(a);
    case Function::Log1p: return log1pf(a);
    case Function::Sqrt: return sqrtf(a);
    case Function::Tanh: return tanhf(a);
    case Function::Sigmoid: return sigmoid(a);
    case Function::Relu: return activate(a, kRelu);
    case Function::Erf: return erff(a);
    case Function::Sin: return sinf(a);
    case Function::Cos: return cosf(a);
    case Function::Floor: return floorf(a);
    case Function::Trunc: return truncf(a);
    case Function::Round: return rintf(a);
    case Function::Log2: return log2f(a);
    case Function::Lgamma: return lgammaf(a);
    case Function::Add: return a + b;
    case Function::Sub: return a - b;
    case Function::Mul: return a * b;
    case Function::Div: return a / b;
    case Function::Pow: return powf(a, b);
    case Function::Min: return lesser(a, b);
    case Function::Max: return greater(a, b);
    case Function::Eq: return a == b;
    case Function::Ne: return a != b;
    case Function::Lt: return a < b;
    case Function::Le: return a <= b;
    case Function::Fmod: return fmodf(a, b);
    case Function::Atan2: return atan2f(a, b);
    case Function::Where: return a != 0 ? b : c;
      // clang-format on
  }
  return a;
}

// Neighbouring warps' items go to different blocks, so that little work spreads over many of them. All
// threads of a warp make the same calls, also for items that do not exist.
template <class Visit>
__device__ inline void each_item(int place, Visit visit) {
  const Share share = shared().instructions()[place].share;
  const int items = share.items * shared().arguments.rows, crew_bits = max(share.team_bits, 5);
  const int crew = (threadIdx.x >> crew_bits) * share.blocks + blockIdx.x - share.first_block;
  const int within = (threadIdx.x & ((1 << crew_bits) - 1)) >> share.team_bits;
#pragma unroll 1
  for (int first = crew << (crew_bits - share.team_bits); first < items;
       first += share.blocks * kThreads >> share.team_bits)
    visit(first + within);
}

__device__ __forceinline__ void run_elementwise(int place, int step) {
  each_item(place, [&](int index) {
    const Item item(place, step, index, true);
    if (!item.is_inside) return;
    const Instruction& own = *item.own;
    const int op = own.op;
    const auto function = static_cast<Function>(own.function);
    float* const target = item.vector(0).at(item.column);
    if (op == kIota) return post(target, item.column ? own.number + item.column : own.number);
    const Vector first = item.vector(1);
    if (op == kGather) {
      const float line = await(item.vector(2).data);
      const bool fits = line >= 0 && line < own.count;
      post(target, await(first.at(item.column, fits ? static_cast<int>(line) : 0)));
      if (!fits) fault(item.row, step);
      return;
    }
    const float* const places[] = {first.at(item.column), item.vector(2).at(item.column)};
    const float found = function >= Function::Add ? peek(places[1]) : 0;
    const float a = await(places[0]), b = await(places[1], found);
    const float c = function == Function::Where ? await(item.vector(3).at(item.column)) : 0;
    if (op == kMap)
      post(target, function == Function::Copy ? a : apply(function, a, b, c));
    else if (a == 0)
      fault(item.row, step);
  });
}

// Up to a warp's threads, or a whole block.
struct Team {
  __device__ explicit Team(int place)
      : size(1 << shared().instructions()[place].share.team_bits), member(threadIdx.x & (size - 1)) {}

  template <class T, class Combine>
  __device__ T across_lanes(int lanes, T value, Combine combine) const {
#pragma unroll
    for (int offset = 1; offset < kWarp; offset *= 2) {
      const T other = __shfl_xor_sync(kWholeWarp, value, offset);
      if (offset < lanes) value = combine(value, other);
    }
    return value;
  }

  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) const {
    value = across_lanes(size, value, combine);
    if (size <= kWarp) return value;
    T* partial = reinterpret_cast<T*>(shared().board.keys);
    if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = partial[threadIdx.x % (kThreads / kWarp)];
    __syncthreads();
    return across_lanes(kThreads / kWarp, value, combine);
  }

  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }

  int size, member;
};

// A thread's share of a vector. It holds the first values, so that the passes over a short one load nothing.
struct Slice {
  static constexpr int kHeld = 4;

  __device__ Slice(const Item& item, const Team& team)
      : from(item.vector(1)),
        first(team.member),
        gap(team.size),
        width(item.is_inside ? item.own->sizes[3] : 0) {
    await(from, first, gap, width, held);
  }

  template <class Visit>
  __device__ void each(Visit visit) const {
    float values[kHeld] = {held[0], held[1], held[2], held[3]};
#pragma unroll 1
    for (int begin = first; begin < width; begin += kHeld * gap) {
      if (begin != first) await(from, begin, gap, width, values);
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        if (begin + i * gap < width) visit(values[i], begin + i * gap);
    }
  }

  Vector from;
  int first, gap, width;
  float held[kHeld];
};

__device__ __forceinline__ void run_softmax(int place, int step) {
  const Team team(place);
  each_item(place, [&](int index) {
    const Item item(place, step, index, false);
    const Vector out = item.vector(0);
    const bool is_log = item.own->function;
    const Slice x(item, team);
    float best = -INFINITY, total = 0;
    x.each([&](float value, int) { best = fmaxf(best, value); });  // a NaN spoils the total anyway
    best = team.reduce(best, [](float a, float b) { return fmaxf(a, b); });
    x.each([&](float value, int) { total += expf(value - best); });
    total = team.sum(total);
    const float scale = is_log ? logf(total) : 1 / total;
    x.each([&](float value, int at) {
      post(out.at(at), is_log ? value - best - scale : expf(value - best) * scale);
    });
  });
}

__device__ __forceinline__ void run_layer_norm(int place, int step) {
  const Team team(place);
  each_item(place, [&](int index) {
    const Item item(place, step, index, false);
    const Vector out = item.vector(0);
    const float eps = item.own->number;
    const Slice x(item, team);
    float mean = 0, squares = 0;
    x.each([&](float value, int) { mean += value; });
    mean = team.sum(mean) / x.width;
    x.each([&](float value, int) { squares += (value - mean) * (value - mean); });
    const float scale = 1 / sqrtf(team.sum(squares) / x.width + eps);
    x.each([&](float value, int at) { post(out.at(at), (value - mean) * scale); });
  });
}

__device__ __forceinline__ void run_reduce(int place, int step) {
  const Team team(place);
  each_item(place, [&](int index) {
    const Item item(place, step, index, false);
    float* const target = item.vector(0).data;
    const int kind = item.own->function;
    const Slice x(item, team);
    float result = 0;
    if (kind == kSum) {
      x.each([&](float value, int) { result += value; });
      result = team.sum(result);
    } else {
      const float sign = kind == kMax || kind == kArgmax ? 1 : -1;
      Key best = 0;
      x.each([&](float value, int at) { best = larger(best, key_of(sign * value, at)); });
      best = team.reduce(best, [](Key a, Key b) { return larger(a, b); });
      if (item.is_inside) result = kind >= kArgmax ? id_of(best) : await(x.from.at(id_of(best)));
    }
    if (item.is_inside && team.member == 0) post(target, result);
  });
}

// A dot product, or an attention's `tanh(keys + query) @ energy`. What tends to come last is awaited last.
template <bool kIsEnergy>
__device__ __forceinline__ void run_contraction(int place, int step) {
  constexpr int kLoads = 8;
  const Team team(place);
  each_item(place, [&](int index) {
    const Item item(place, step, index, false);
    const int width = item.is_inside ? item.own->sizes[3] : 0;
    const bool stores = item.is_inside && team.member == 0;
    float* const target = item.vector(0).data;
    const Vector left = item.vector(1), right = item.vector(2),
                 energies = kIsEnergy ? item.vector(3) : Vector{};
    const float *biases = nullptr, *masks = nullptr;
    float sum = 0, bias = 0, mask = 0;
    if (kIsEnergy && stores)
      bias = peek(biases = item.vector(4).data), mask = peek(masks = item.vector(5).data);
#pragma unroll 1
    for (int first = team.member; first < width; first += kLoads * team.size) {
      float a[kLoads], b[kLoads], energy[kLoads];
      if (kIsEnergy) await(energies, first, team.size, width, energy);
      await(kIsEnergy ? left : right, first, team.size, width, a);
      await(kIsEnergy ? right : left, first, team.size, width, b);
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        sum = kIsEnergy ? fmaf(tanhf(a[i] + b[i]), energy[i], sum) : fmaf(a[i], b[i], sum);
    }
    sum = team.sum(sum);
    if (kIsEnergy && stores) sum = await(masks, mask) != 0 ? item.own->number : sum + await(biases, bias);
    if (stores) post(target, sum);
  });
}

}  // namespace bigru::cuda
