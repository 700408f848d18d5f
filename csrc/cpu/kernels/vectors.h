// The kernels without packed weights: sums, attention and normalisation.
#pragma once

#include "cpu/kernels/selection.h"

namespace bigru {
namespace {

// Four running sums, each updated by add(sum, start, lanes left).
template <class Add>
BIGRU_INLINE float accumulate(Index n, Add add) {
  Vec sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    BIGRU_UNROLL for (int j = 0; j < 4; ++j) sums[j] = add(sums[j], i + j * kLanes, Index{kLanes});
  }
  for (; i < n; i += kLanes) sums[0] = add(sums[0], i, n - i);
  return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

float sum(const float* x, Index n) {
  Doubles sums{};
  each_vector(n, [&](Index i, Index left) { sums += widen(load_first(x + i, left)); });
  return static_cast<float>(total(sums));
}

void column_sums(const float* x, Index stride, Index count, Index n, float* out) {
  using Wide = double __attribute__((vector_size(8 * kLanes)));
  each_vector(n, [&](Index i, Index left) __attribute__((always_inline)) {
    Wide sums{};
    for (Index j = 0; j < count; ++j) {
      __builtin_prefetch(x + j * stride + i + 32);
      sums += __builtin_convertvector(load_first(x + j * stride + i, left), Wide);
    }
    store_first(out + i, left, __builtin_convertvector(sums, Vec));
  });
}

float dot(const float* a, const float* b, Index n) {
  return accumulate(n, [&](Vec sum, Index i, Index left) {
    return mul_add(load_first(a + i, left), load_first(b + i, left), sum);
  });
}

float energy(const float* key, const float* query, const float* weight, Index n) {
  return accumulate(n, [&](Vec sum, Index i, Index left) __attribute__((always_inline)) {
    __builtin_prefetch(key + n + i);  // the next key, as a rule
    const Vec hidden = tanh(load_first(key + i, left) + load_first(query + i, left));
    return mul_add(hidden, load_first(weight + i, left), sum);
  });
}

// tanh(x) = 1 - 2 / (1 + exp(2 x))
float factored_energy(const float* key, const float* query, const float* weight, Index n) {
  return accumulate(n, [&](Vec sum, Index i, Index left) __attribute__((always_inline)) {
    __builtin_prefetch(key + 2 * n + i);
    const Vec divisor = mul_add(load_first(key + i, left), load_first(query + i, left), splat(1));
    return mul_add(1.0f - 2.0f / divisor, load_first(weight + i, left), sum);
  });
}

void mix_rows(const float* weights, const float* rows, Index stride, Index k, Index n, float* out) {
  constexpr int kWide = 8, kRowsAhead = 6;
  Index i = 0;
  for (; i + kWide * kLanes <= n; i += kWide * kLanes) {
    Vec sums[kWide] = {};
    for (Index j = 0; j < k; ++j) {
      const float* ahead = rows + lesser(j + kRowsAhead, k - 1) * stride + i;
      BIGRU_UNROLL for (int c = 0; c < kWide * kLanes; c += 16) __builtin_prefetch(ahead + c);
      BIGRU_UNROLL for (int c = 0; c < kWide; ++c) {
        sums[c] = mul_add(splat(weights[j]), load(rows + j * stride + i + c * kLanes), sums[c]);
      }
    }
    BIGRU_UNROLL for (int c = 0; c < kWide; ++c) store(out + i + c * kLanes, sums[c]);
  }
  for (; i < n; i += kLanes) {
    Vec sum{};
    for (Index j = 0; j < k; ++j)
      sum = mul_add(splat(weights[j]), load_first(rows + j * stride + i, n - i), sum);
    store_first(out + i, n - i, sum);
  }
}

void softmax(const float* x, Index n, bool log, float* out) {
  const float best = range(x, n).high;
  const double mass = exponentiate(x, n, best, 1, log ? nullptr : out);
  const float term = static_cast<float>(log ? __builtin_log(mass) : 1 / mass);
  each_vector(n, [&](Index i, Index left) {
    store_first(out + i, left,
                log ? (load_first(x + i, left) - best) - term : load_first(out + i, left) * term);
  });
}

void layer_norm(const float* x, Index n, float eps, float* out) {
  const float count = static_cast<float>(n), mean = sum(x, n) / count;
  each_vector(n, [&](Index i, Index left) { store_first(out + i, left, load_first(x + i, left) - mean); });
  const float scale = 1 / __builtin_sqrtf(dot(out, out, n) / count + eps);
  each_vector(n, [&](Index i, Index left) { store_first(out + i, left, load_first(out + i, left) * scale); });
}

}  // namespace
}  // namespace bigru
