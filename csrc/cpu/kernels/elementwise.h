// Elementwise functions and extremes, over blocks of vectors, so that short vectors share one call.
#pragma once

#include "cpu/kernels/vector_math.h"

// Unlike lgammaf, it writes no global.
extern "C" float lgammaf_r(float, int*) noexcept;

namespace bigru {
namespace {

__attribute__((noinline)) Vec gather_lanes(const float* from, Index step, Index left) {
  Vec x{};
  for (Index i = 0; i < lesser<Index>(left, kLanes); ++i) x[i] = from[i * step];
  return x;
}

__attribute__((noinline)) void scatter_lanes(float* to, Index step, Index left, Vec x) {
  for (Index i = 0; i < lesser<Index>(left, kLanes); ++i) to[i * step] = x[i];
}

BIGRU_INLINE Vec load_strided(const float* from, Index i, Index step, Index left) {
  if (step == 1) return load_first(from + i, left);
  return step == 0 ? splat(*from) : gather_lanes(from + i * step, step, left);
}

BIGRU_INLINE void store_strided(float* to, Index i, Index step, Index left, Vec x) {
  step == 1 ? store_first(to + i, left, x) : scatter_lanes(to + i * step, step, left, x);
}

// A store waits for its cache line alone, and that line is often in another core's cache. So results are
// fetched some vectors ahead. Fetches the first ones, and returns how many vectors those are.
inline Index fetch_first_results(Index vectors, Index width, Block out) {
  constexpr Index kAhead = 512;
  Index v = 0;
  for (; v < vectors && v * width < kAhead; ++v)
    for (Index i = 0; i < width; i += 16) __builtin_prefetch(out.data + v * out.stride + i, 1);
  return v;
}

// Not inlined, so that a call pays only for the registers of its own function.
template <int... k, class F>
__attribute__((noinline)) void map_vectors(F f, Index vectors, Index width, const Block* operands) {
  const Block x[] = {operands[0], operands[k]...};
  const bool by_vectors = x[0].step == 1 && ((x[k].step == 0 || x[k].step == 1) && ...);
  const Index lead = by_vectors ? fetch_first_results(vectors, width, x[0]) : 0;
  for (Index v = 0; v < vectors; ++v) {
    float* const at[] = {x[0].data + v * x[0].stride, x[k].data + v * x[k].stride...};
    if (!by_vectors) {
      for (Index i = 0; i < width; i += kLanes)
        store_strided(at[0], i, x[0].step, width - i, f(load_strided(at[k], i, x[k].step, width - i)...));
      continue;
    }
    // A repeated value is read from a vector of its copies, so that one loop serves every mix of operands.
    const Vec repeated[] = {Vec{}, splat(*at[k])...};
    const float* const from[] = {nullptr,
                                 x[k].step ? at[k] : reinterpret_cast<const float*>(&repeated[k])...};
    const float* later = x[0].data + lesser(v + lead, vectors - 1) * x[0].stride;
    each_vector(width, [&](Index i, Index left) __attribute__((always_inline)) {
      __builtin_prefetch(later + i, 1);
      store_first(at[0] + i, left, f(load_first(from[k] + (i & -x[k].step), left)...));
    });
  }
}

// out's vectors are x's columns.
__attribute__((noinline)) void transpose(Index vectors, Index width, Block out, Block x) {
  for (Index i = 0; i < width; i += kLanes) {
    const float* rows[kLanes];
    for (Index lane = 0; lane < kLanes; ++lane) rows[lane] = x.data + lesser(i + lane, width - 1) * x.step;
    for (Index v = 0; v < vectors; v += 4) {
      const Index first = lesser(v, vectors - 4);
      Vec columns[4];
      BIGRU_UNROLL for (int k = 0; k < 4; ++k)
          __builtin_prefetch(out.data + (first + k) * out.stride + lesser(i + 16, width - 1), 1);
      load_transposed(rows, first, columns);
      BIGRU_UNROLL for (int k = 0; k < 4; ++k)
          store_first(out.data + (first + k) * out.stride + i, width - i, columns[k]);
    }
  }
}

template <int... k, class F>
__attribute__((noinline)) void map_scalars(F f, Index vectors, Index width, const Block* operands) {
  const Index steps[] = {operands[0].step, operands[k].step...};
  for (Index v = 0; v < vectors; ++v) {
    float* const at[] = {operands[0].data + v * operands[0].stride,
                         operands[k].data + v * operands[k].stride...};
    if (steps[0] == 1 &&
        ((steps[k] == 1) && ...)) {  // the compiler makes vector code of the simple functions
      for (Index i = 0; i < width; ++i) at[0][i] = f(at[k][i]...);
    } else {
      for (Index i = 0; i < width; ++i) at[0][i * steps[0]] = f(at[k][i * steps[k]]...);
    }
  }
}

void map(Function function, Index vectors, Index width, const Block* x) {
  const auto unary = [&](auto f) { map_vectors<1>(f, vectors, width, x); };
  const auto binary = [&](auto f) { map_vectors<1, 2>(f, vectors, width, x); };
  const auto scalar = [&](auto f) { map_scalars<1>(f, vectors, width, x); };
  const auto scalars = [&](auto f) { map_scalars<1, 2>(f, vectors, width, x); };
  // clang-format off
  switch (function) {
    case Function::Copy:
      if (x[0].step == 1 && x[1].step > 1 && x[1].stride == 1 && vectors >= 4 && width >= 4)
        return transpose(vectors, width, x[0], x[1]);
      if (x[0].step != 1 || (x[1].step != 0 && x[1].step != 1)) return scalar([](float a) { return a; });
      return unary([](Vec a) { return a; });
    case Function::Neg: return unary([](Vec a) { return -a; });
    case Function::Abs: return unary([](Vec a) { return magnitude(a); });
    case Function::Exp: return unary([](Vec a) { return exp(a); });
    case Function::Tanh: return unary([](Vec a) { return tanh(a); });
    case Function::Sigmoid: return unary([](Vec a) { return sigmoid(a); });
    case Function::Relu: return unary([](Vec a) { return relu(a); });
    case Function::Expm1: return unary([](Vec a) { return expm1(a); });
    case Function::Log: return unary([](Vec a) { return log(a); });
    case Function::Log1p: return unary([](Vec a) { return log1p(a); });
    case Function::Sqrt: return scalar([](float a) { return __builtin_sqrtf(a); });
    case Function::Erf: return unary([](Vec a) { return erf(a); });
    case Function::Sin: return scalar([](float a) { return __builtin_sinf(a); });
    case Function::Cos: return scalar([](float a) { return __builtin_cosf(a); });
    case Function::Floor: return scalar([](float a) { return __builtin_floorf(a); });
    case Function::Trunc: return scalar([](float a) { return __builtin_truncf(a); });
    case Function::Round: return scalar([](float a) { return __builtin_rintf(a); });
    case Function::Log2: return scalar([](float a) { return __builtin_log2f(a); });
    case Function::Lgamma: return scalar([](float a) { int sign; return lgammaf_r(a, &sign); });
    case Function::Add: return binary([](Vec a, Vec b) { return a + b; });
    case Function::Sub: return binary([](Vec a, Vec b) { return a - b; });
    case Function::Mul: return binary([](Vec a, Vec b) { return a * b; });
    case Function::Div: return binary([](Vec a, Vec b) { return a / b; });
    case Function::Min: return binary([](Vec a, Vec b) { return b != b ? b : lesser(a, b); });
    case Function::Max: return binary([](Vec a, Vec b) { return maximum(a, b); });
    case Function::Eq: return binary([](Vec a, Vec b) { return a == b ? splat(1) : Vec{}; });
    case Function::Ne: return binary([](Vec a, Vec b) { return a != b ? splat(1) : Vec{}; });
    case Function::Lt: return binary([](Vec a, Vec b) { return a < b ? splat(1) : Vec{}; });
    case Function::Le: return binary([](Vec a, Vec b) { return a <= b ? splat(1) : Vec{}; });
    case Function::Pow: return scalars([](float a, float b) { return b == 2 ? a * a : __builtin_powf(a, b); });
    case Function::Fmod: return scalars([](float a, float b) { return __builtin_fmodf(a, b); });
    case Function::Atan2: return scalars([](float a, float b) { return __builtin_atan2f(a, b); });
    case Function::Where:
      return map_vectors<1, 2, 3>([](Vec test, Vec yes, Vec no) { return test != Vec{} ? yes : no; },
                         vectors, width, x);
  }
  // clang-format on
}

// Each lane takes one of several neighbouring columns down its length.
void column_extremes(float sign, bool as_index, Index columns, Index length, Block x, float* out) {
  each_vector(columns, [&](Index i, Index left) {
    Vec best = load_first(x.data + i, left) * sign, place{};
    for (Index j = 1; !as_index && j < length; ++j)
      best = maximum(best, load_first(x.data + j * x.step + i, left) * sign);
    for (Index j = 1; as_index && j < length; ++j) {
      const Vec next = load_first(x.data + j * x.step + i, left) * sign;
      const auto stays = (next <= best) | (best != best);
      place = stays ? place : splat(static_cast<float>(j));
      best = stays ? best : next;
    }
    store_first(out + i, left, as_index ? place : best * sign);
  });
}

Index place_of_extreme(float sign, const float* x, Index n) {
  const auto signed_at = [&](Index i) { return load_first(x + i, n - i, -sign * kInfinity) * sign; };
  Vec best = splat(-kInfinity);
  for (Index i = 0; i < n; i += kLanes) {
    const Vec next = signed_at(i);
    if (any_nan(next)) return i + __builtin_ctz(~lanes_at_most(next, next));
    best = greater(best, next);
  }
  best = splat(highest(best));
  for (Index i = 0; i < n; i += kLanes) {
    if (const unsigned reached = lanes_at_most(best, signed_at(i)))
      return lesser(i + __builtin_ctz(reached), n - 1);
  }
  return 0;
}

void extremes(bool largest, bool as_index, Index vectors, Index width, Block x, float* out) {
  const float sign = largest ? 1.0f : -1.0f;
  if (x.step != 1) return column_extremes(sign, as_index, vectors, width, x, out);
  for (Index v = 0; v < vectors; ++v, x.data += x.stride) {
    const Index place = place_of_extreme(sign, x.data, width);
    out[v] = as_index ? static_cast<float>(place) : x.data[place];
  }
}

}  // namespace
}  // namespace bigru
