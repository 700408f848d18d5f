// Just enough of CUDA to run the kernels on a CPU, with one fiber a thread.
// A fiber runs until it must wait, and the first that can go on is next, so one warp gets as far ahead of the
// others as the barriers allow. A missing barrier then shows in one of the two orders.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#define __global__
#define __device__
#define __noinline__
#define __forceinline__ inline
#define __grid_constant__
#define __shared__ static  // only for kernels whose blocks run one at a time
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx;

namespace emulator {

constexpr int kMostThreads = 512, kMostBlocks = 8, kLanes = 32;
enum class State { kReady, kPolling, kAtShuffle, kAtBarrier, kAtGridBarrier, kDone };

struct Fiber {
  std::unique_ptr<char[]> stack;
  jmp_buf place;  // switching by setjmp spares swapcontext's system call
  State state;
  std::uint64_t offered[2];  // shuffles alternate, so a quick lane cannot overwrite what a slow one needs
  unsigned shuffles;
};

struct Block {
  Fiber fibers[kMostThreads];
  dim3 index;
  std::vector<char> memory;
  int votes, outcome;  // of __syncthreads_count
};

inline Block blocks[kMostBlocks];
inline Block* block;
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline bool has_moved;  // something other than polling has happened

[[gnu::noinline]] inline void wait(State state) {
  has_moved |= state != State::kPolling;
  block->fibers[threadIdx.x].state = state;
  if (!_setjmp(block->fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void resume(int thread) {
  constexpr std::size_t kStack = 64 << 10;
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = block->fibers[threadIdx.x];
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

inline bool are_all(const Fiber* fibers, int count, State state) {
  return std::all_of(fibers, fibers + count, [&](const Fiber& fiber) { return fiber.state == state; });
}

inline void release(Fiber* fibers, int count) {
  for (int i = 0; i < count; ++i) fibers[i].state = State::kReady;
}

inline void run_warp(int warp, bool backwards) {
  for (Fiber* lanes = block->fibers + warp * kLanes;; release(lanes, kLanes)) {
    for (int i = 0; i < kLanes; ++i) {
      const int lane = backwards ? kLanes - 1 - i : i;
      if (lanes[lane].state <= State::kPolling) resume(warp * kLanes + lane);
    }
    if (!are_all(lanes, kLanes, State::kAtShuffle)) return;
  }
}

// Runs it until it ends, or waits for another block.
inline void run_block(Block& chosen, int threads, bool backwards) {
  block = &chosen, blockIdx = chosen.index;
  for (const int warps = threads / kLanes;; release(chosen.fibers, threads)) {
    for (int i = 0; i < warps; ++i) run_warp(backwards ? warps - 1 - i : i, backwards);
    if (!are_all(chosen.fibers, threads, State::kAtBarrier)) return;
    chosen.outcome = chosen.votes, chosen.votes = 0;
  }
}

inline void run_together(int count, int threads, bool backwards) {
  constexpr int kMostIdleRounds = 100;
  const auto all_are = [&](State state) {
    return std::all_of(blocks, blocks + count,
                       [&](const Block& x) { return are_all(x.fibers, threads, state); });
  };
  for (int idle = 0, is_new = true; is_new || !all_are(State::kDone); is_new = false) {
    if (is_new || all_are(State::kAtGridBarrier))
      for (int i = 0; i < count; ++i) release(blocks[i].fibers, threads);
    has_moved = false;
    for (int i = 0; i < count; ++i) run_block(blocks[backwards ? count - 1 - i : i], threads, backwards);
    idle = has_moved ? 0 : idle + 1;
    if (idle > kMostIdleRounds) throw std::logic_error("threads wait for each other");
  }
}

struct Start {
  template <class... Arguments>
  void operator()(void (*function)(Arguments...), dim3 grid, int threads, Arguments... arguments) const {
    kernel = [&] { function(arguments...); };
    for (unsigned count = grid.x * grid.y * grid.z, i = 0; i < count; ++i) {
      const unsigned number = backwards ? count - 1 - i : i;
      blocks[0].index = {number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y};
      run_together(1, threads, backwards);
    }
  }

  template <class Arguments>
  void together(void (*function)(Arguments), unsigned count, int threads, int shared_bytes,
                Arguments arguments) const {
    if (count > kMostBlocks) throw std::invalid_argument("so many blocks cannot run at once");
    kernel = [&] { function(arguments); };
    for (unsigned i = 0; i < count; ++i)
      blocks[i].index = {i, 0, 0}, blocks[i].memory.assign(shared_bytes, '\x7F');
    run_together(count, threads, backwards);
  }

  bool backwards;
};

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::State::kAtBarrier); }

inline int __syncthreads_count(bool vote) {
  emulator::block->votes += vote;
  __syncthreads();
  return emulator::block->outcome;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int lanes) {
  emulator::Fiber& fiber = emulator::block->fibers[threadIdx.x];
  const unsigned turn = fiber.shuffles++ % 2;
  std::memcpy(&fiber.offered[turn], &value, sizeof value);
  emulator::wait(emulator::State::kAtShuffle);
  std::memcpy(&value, &emulator::block->fibers[threadIdx.x ^ lanes].offered[turn], sizeof value);
  return value;
}

using std::max, std::min;
inline float __ldg(const float* from) { return *from; }
inline float __fdividef(float a, float b) { return a / b; }
inline int atomicAdd(int* target, int amount) { return (*target += amount) - amount; }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline _Float16 __ushort_as_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
inline float __half2float(_Float16 x) { return x; }

// In place of csrc/cuda/intrinsics.cuh.
inline unsigned load_fresh(const void* from) { return *static_cast<const unsigned*>(from); }
inline void store_now(void* to, unsigned word) {
  *static_cast<unsigned*>(to) = word, emulator::has_moved = true;
}
template <class T>
T load_constant(const T* from, bool /*fleeting*/) {
  return *from;
}
inline unsigned warp_max(unsigned x) {
  for (int offset = 16; offset > 0; offset /= 2) x = max(x, __shfl_xor_sync(~0u, x, offset));
  return x;
}
inline void let_others_run(bool has_waited) {
  if (has_waited) emulator::wait(emulator::State::kPolling);
}
inline void synchronize_grid() { emulator::wait(emulator::State::kAtGridBarrier); }
inline void* shared_memory() { return emulator::block->memory.data(); }
