// Fork-join over the process's one pool of threads, driven by the calling thread.
#pragma once

#include <algorithm>
#include <span>
#include <type_traits>
#include <vector>

#include "cpu/float_mode.h"
#include "cpu/kernels/kernels.h"

namespace bigru {

constexpr int kMaxThreads = 256;
// A task is copied to its thread. What it captures by reference costs that thread a further wait.
constexpr std::size_t kTaskBytes = 176;

// What the engine asks of the program around it, always on the calling thread.
class Host {
 public:
  struct Tensor {
    float* data;
    std::span<const Index> shape;
  };

  // For one row: tensors[0] is to be filled from the others. The row is faulted unless that is done.
  struct Call {
    std::vector<Tensor> tensors;
    std::span<const Index> symbols;
    bool is_done = false;
  };

  virtual ~Host() = default;
  // Called every few tens of milliseconds; throws to abandon the work.
  virtual void check_interrupt() {}
  virtual void call(Index /*function*/, std::span<Call> /*rows*/) {}
};

struct Workers;

// The threads of one call. While one call holds the process's workers, the others work alone.
// Work is counted in multiply-adds that stream their weight from the cache, about 20 to the nanosecond.
class ThreadPool {
 public:
  // The most work between two looks at the interrupt.
  static constexpr Index kRound = Index{1} << 27;

  ThreadPool(int threads, Host& host);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }
  Host& host() const { return host_; }

  // How many slices this much work is worth.
  int slices(Index work, Index most) const {
    constexpr Index kWorthAFork = 16384;
    return static_cast<int>(std::max<Index>(1, std::min({work / kWorthAFork, most, Index{threads_}})));
  }

  // Calls task(slice) for each slice, which must not throw. Slice i goes to the same thread each time,
  // unless that thread is late. Afterwards it may throw for an interrupt.
  template <class Task>
  void run(int slices, Index work, const Task& task) {
    if (slices == 1) {
      task(0);
    } else {
      static_assert(std::is_trivially_copyable_v<Task> && sizeof(Task) <= kTaskBytes);
      const auto call = [](const void* erased, int slice) { (*static_cast<const Task*>(erased))(slice); };
      fork(slices, call, &task, sizeof task);
    }
    spend(work);
  }

  // Calls task(slice, turn) for each slice and turn. A turn begins when all slices have ended the one before.
  // That costs less than a run() for each turn.
  template <class Task>
  void run_in_lockstep(int slices, Index turns, Index work, const Task& task) {
    const auto call = [](const void* erased, int slice, Index turn) {
      (*static_cast<const Task*>(erased))(slice, turn);
    };
    lockstep(slices, turns, call, &task);
    spend(work);
  }

  // Calls task(slice, begin, end) on ranges that cover [0, count).
  template <class Task>
  void split(Index count, Index work_each, const Task& task) {
    const Index round = std::max<Index>(threads_, kRound / std::max<Index>(work_each, 1));
    for (Index start = 0; start < count; start += round) {
      const Index n = std::min(round, count - start);
      const int parts = slices(n * work_each, n);
      run(parts, n * work_each,
          [=, &task](int i) { task(i, start + n * i / parts, start + n * (i + 1) / parts); });
    }
  }

  // Accounts for work that is done, and looks at the interrupt when it is time.
  void spend(Index work) {
    unchecked_ += work + 1024;
    if (unchecked_ > kRound / 32) poll();
  }

  // Returns call(), run with the floating-point settings of the program around the engine.
  template <class Call>
  auto call_out(const Call& call) {
    const FloatMode callers(mode_.outer());
    return call();
  }

 private:
  void fork(int slices, void (*call)(const void*, int), const void* task, std::size_t bytes);
  void lockstep(int slices, Index turns, void (*call)(const void*, int, Index), const void* task);
  void poll();

  FloatMode mode_;
  Host& host_;
  Workers* workers_ = nullptr;
  int threads_ = 1;
  Index unchecked_ = 0;
  Index next_poll_ = 0;
};

}  // namespace bigru
