#include "cpu/top_k.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace bigru {
namespace {

// A better entry has a smaller key. The low half is the index.
std::uint64_t key_of(float x, Index index, bool largest) {
  const std::uint32_t bits = std::isnan(x) ? 0x7fffffffu : std::bit_cast<std::uint32_t>(x == 0 ? 0.0f : x);
  const std::uint32_t rank = bits >> 31 ? ~bits : bits | 0x80000000u;
  return std::uint64_t{largest ? ~rank : rank} << 32 | static_cast<std::uint32_t>(index);
}

Index index_of(std::uint64_t key) { return static_cast<std::uint32_t>(key); }

// Has no branch, so that the compiler makes vector code of it.
bool may_beat(const float* x, Index n, float worst, bool largest) {
  const float sign = largest ? 1.0f : -1.0f, bar = sign * worst;
  int found = 0;
  for (Index i = 0; i < n; ++i) found |= !(sign * x[i] <= bar);
  return found;
}

}  // namespace

void top_k(const float* x, Index n, Index k, bool largest, std::uint64_t* keys, float* values,
           float* indices) {
  constexpr Index kBlock = 32;
  for (Index i = 0; i < k; ++i) keys[i] = key_of(x[i], i, largest);
  if (k < n) std::make_heap(keys, keys + k);
  for (Index start = k; start < n; start += kBlock) {
    const Index end = std::min(n, start + kBlock);
    if (!may_beat(x + start, end - start, x[index_of(keys[0])], largest)) continue;
    for (Index i = start; i < end; ++i) {
      const std::uint64_t key = key_of(x[i], i, largest);
      if (key > keys[0]) continue;
      std::pop_heap(keys, keys + k);
      keys[k - 1] = key;
      std::push_heap(keys, keys + k);
    }
  }
  std::sort(keys, keys + k);
  for (Index i = 0; i < k; ++i) {
    values[i] = x[index_of(keys[i])];
    indices[i] = static_cast<float>(index_of(keys[i]));
  }
}

}  // namespace bigru
