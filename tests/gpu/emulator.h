// Just enough of CUDA to run the kernels on a CPU: one fiber a thread, one block at a time.
// A fiber runs until it must wait, and the first that can go on is next, so one warp gets as far ahead of the
// others as the barriers allow. A missing barrier then shows in one of the two orders.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx;

namespace emulator {

constexpr int kMostThreads = 1024, kLanes = 32;
enum class State { kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  std::unique_ptr<char[]> stack;
  jmp_buf place;  // switching by setjmp spares swapcontext's system call
  State state;
  std::uint64_t offered[2];  // shuffles alternate, so a quick lane cannot overwrite what a slow one needs
  unsigned shuffles;
};

inline Fiber fibers[kMostThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;

[[gnu::noinline]] inline void wait(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void resume(int thread) {
  constexpr std::size_t kStack = 64 << 10;
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[threadIdx.x];
  if (fiber.stack) _longjmp(fiber.place, 1);
  fiber.stack.reset(new char[kStack]);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStack};
  makecontext(
      &context,
      [] {
        for (;;) kernel(), wait(State::kDone);
      },
      0);
  setcontext(&context);
}

// Runs a warp until all of its lanes are at a barrier, or done.
inline State run_warp(int warp, bool backwards) {
  Fiber* lanes = fibers + warp * kLanes;
  do {
    for (int i = 0; i < kLanes; ++i) resume(warp * kLanes + (backwards ? kLanes - 1 - i : i));
    for (int i = 1; i < kLanes; ++i)
      if (lanes[i].state != lanes[0].state)
        throw std::logic_error("a warp's lanes wait for different things");
  } while (lanes[0].state == State::kAtShuffle);
  return lanes[0].state;
}

inline void run_block(int threads, bool backwards) {
  const int warps = threads / kLanes;
  for (int done = 0; done < warps;) {
    for (int i = 0; i < warps; ++i)
      done += run_warp(backwards ? warps - 1 - i : i, backwards) == State::kDone;
    if (done && done < warps) throw std::logic_error("some warps left while others wait at a barrier");
  }
}

struct Start {
  template <class... Arguments>
  void operator()(void (*function)(Arguments...), dim3 blocks, int threads, Arguments... arguments) const {
    kernel = [&] { function(arguments...); };
    for (unsigned count = blocks.x * blocks.y * blocks.z, i = 0; i < count; ++i) {
      const unsigned block = backwards ? count - 1 - i : i;
      blockIdx = {block % blocks.x, block / blocks.x % blocks.y, block / blocks.x / blocks.y};
      run_block(threads, backwards);
    }
  }

  bool backwards;
};

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::State::kAtBarrier); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int lanes) {
  emulator::Fiber& fiber = emulator::fibers[threadIdx.x];
  const unsigned turn = fiber.shuffles++ % 2;
  std::memcpy(&fiber.offered[turn], &value, sizeof value);
  emulator::wait(emulator::State::kAtShuffle);
  std::memcpy(&value, &emulator::fibers[threadIdx.x ^ lanes].offered[turn], sizeof value);
  return value;
}

inline int atomicAdd(int* target, int amount) { return (*target += amount) - amount; }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline _Float16 __ushort_as_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
inline float __half2float(_Float16 x) { return x; }
