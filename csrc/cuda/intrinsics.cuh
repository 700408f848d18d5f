// What the kernels need of the hardware beyond plain CUDA. tests/gpu/emulator.h has the same for a CPU.
#pragma once

#include <cooperative_groups.h>

#include <cstring>
#include <type_traits>

namespace bigru::cuda {

// These two go to the cache that all multiprocessors share, and order nothing else.
__device__ inline unsigned load_fresh(const void* from) {
  unsigned word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}

__device__ inline void store_now(void* to, unsigned word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" : : "l"(to), "r"(word));
}

// What is `fleeting` leaves the caches first.
template <class T>
__device__ inline T load_constant(const T* from, bool fleeting) {
  using Words = std::conditional_t<sizeof(T) == sizeof(uint4), uint4, uint2>;
  const auto* words = reinterpret_cast<const Words*>(from);
  const Words loaded = fleeting ? __ldcs(words) : __ldg(words);
  T value;
  memcpy(&value, &loaded, sizeof value);
  return value;
}

__device__ inline unsigned warp_max(unsigned x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, x);
#else
  for (int offset = 16; offset > 0; offset /= 2) x = max(x, __shfl_xor_sync(~0u, x, offset));
  return x;
#endif
}

__device__ inline void let_others_run(bool /*has_waited*/) {}

__device__ inline void synchronize_grid() { cooperative_groups::this_grid().sync(); }

__device__ inline void* shared_memory() {
  extern __shared__ uint4 words[];
  return words;
}

}  // namespace bigru::cuda
