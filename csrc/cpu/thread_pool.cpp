#include "cpu/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace bigru {
namespace {

// In nanoseconds.
constexpr Index kSpinAlone = 50'000;  // then a waiting worker offers its core to others
constexpr Index kSpin = 400'000;      // then it sleeps
constexpr Index kStall = 500'000;     // a slice this late means that its thread lost its core
constexpr Index kLongestRest = 200'000'000;
constexpr Index kPollEvery = 25'000'000;

Index now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("yield");
#endif
}

// Spins, and sleeps once the wait has become a stall, which frees this core for the late thread.
class Wait {
 public:
  explicit Wait(Index busy_since) : busy_since_(busy_since) {}

  void pause() {
    relax();
    if (++spins_ % 64) return;
    if (!since_) since_ = now();
    waited_ = now() - since_;
    if (stalled()) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

  // Work that took long may also end further apart.
  bool stalled() const { return since_ && waited_ > kStall + (since_ - busy_since_); }
  Index waited() const { return waited_; }

 private:
  Index busy_since_, since_ = 0, waited_ = 0;
  unsigned spins_ = 0;
};

// How far one slice of a lockstep run has come. Whoever raises `begun` takes that turn.
struct Progress {
  alignas(128) std::atomic<Index> begun;
  alignas(128) std::atomic<Index> ended;

  bool claim(Index turn) { return begun.compare_exchange_strong(turn, turn + 1); }
};

}  // namespace

// One thread and its mailbox. Whoever moves `state` away from Posted runs the slice.
struct alignas(128) Worker {
  enum State { Idle, Posted, Running };

  std::atomic<State> state{Idle};
  std::atomic<bool> asleep{false};
  void (*call)(const void*, int) = nullptr;
  alignas(16) char task[kTaskBytes];
  alignas(128) std::mutex mutex;
  std::condition_variable alarm;

  bool claim(State next) {
    State posted = Posted;
    if (state.load(std::memory_order_relaxed) != Posted) return false;
    for (std::size_t byte = 48; byte < kTaskBytes; byte += 64) __builtin_prefetch(task + byte);
    return state.compare_exchange_strong(posted, next);
  }

  void post(void (*function)(const void*, int), const void* argument, std::size_t bytes) {
    std::memcpy(task, argument, bytes);
    call = function;
    // Not a full fence, which would wait for the other core. A missed alarm only leaves the slice to the
    // caller.
    state.store(Posted, std::memory_order_release);
    if (asleep.load(std::memory_order_relaxed) && asleep.exchange(false)) {
      {
        std::lock_guard wait_until_it_listens(mutex);
      }
      alarm.notify_one();
    }
  }

  void await_slice() {
    Index since = 0;
    for (unsigned spins = 1; !claim(Running); ++spins) {
      relax();
      if (spins % 64) continue;
      const Index time = now();
      if (!since) since = time;
      if (time - since > kSpin) {
        std::unique_lock lock(mutex);
        asleep.store(true);
        if (state.load() != Posted) alarm.wait(lock, [&] { return !asleep.load(); });
        asleep.store(false);
        since = 0;
      } else if (time - since > kSpinAlone) {
        std::this_thread::yield();
      }
    }
  }

  [[noreturn]] void serve(int slice) {
    FloatMode::set(FloatMode::kKernels);
    for (;;) {
      await_slice();
      call(task, slice);
      state.store(Idle, std::memory_order_release);
    }
  }
};

// Never destroyed: its threads may outlive main, and a forked child must not touch their locks.
struct Workers {
  std::atomic<bool> taken{false};
  Worker* workers[kMaxThreads] = {};  // slice 0 is the caller's
  int size = 1;
  Index resting_until = 0, rest_factor = 1;

  void grow(int threads) {
    if (size >= threads) return;
    sigset_t all, before;  // signals belong to the host's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      for (; size < threads; ++size) {
        auto worker = std::make_unique<Worker>();
        std::thread(&Worker::serve, worker.get(), size).detach();
        workers[size] = worker.release();
      }
    } catch (const std::exception&) {
      // The system allows no more threads. Fewer give the same results.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  // One hiccup costs little. Stalls that keep coming mean a busy core, and earn ever longer rests.
  void rest_after(Index stall, Index time) {
    const bool again = time - resting_until < 8 * stall;
    rest_factor = again ? std::min<Index>(rest_factor * 4, 64) : 1;
    resting_until = time + (again ? std::min(stall * rest_factor, kLongestRest) : 0);
  }
};

namespace {

std::atomic<Workers*> shared_workers{nullptr};
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { shared_workers.store(nullptr); });

Workers* take_pool() {
  Workers* workers = shared_workers.load();
  if (!workers) {
    auto fresh = std::make_unique<Workers>();
    if (shared_workers.compare_exchange_strong(workers, fresh.get())) workers = fresh.release();
  }
  return workers->taken.exchange(true, std::memory_order_acquire) ? nullptr : workers;
}

}  // namespace

ThreadPool::ThreadPool(int threads, Host& host) : host_(host), workers_(threads > 1 ? take_pool() : nullptr) {
  if (workers_) threads_ = std::min(threads, kMaxThreads);
}

ThreadPool::~ThreadPool() {
  if (workers_) workers_->taken.store(false, std::memory_order_release);
}

void ThreadPool::fork(int slices, void (*call)(const void*, int), const void* task, std::size_t bytes) {
  workers_->grow(slices);
  const Index start = now();
  const int helped = start < workers_->resting_until ? 1 : std::min(slices, workers_->size);
  for (int i = 1; i < helped; ++i) workers_->workers[i]->post(call, task, bytes);
  call(task, 0);
  for (int i = helped; i < slices; ++i) call(task, i);
  for (int i = 1; i < helped; ++i)
    if (workers_->workers[i]->claim(Worker::Idle)) call(task, i);

  Wait wait(start);
  for (int i = 1; i < helped; ++i)
    while (workers_->workers[i]->state.load(std::memory_order_acquire) != Worker::Idle) wait.pause();
  if (wait.stalled()) workers_->rest_after(wait.waited(), now());
}

// Only the caller takes the turns of a thread that is late, so a run never depends on a worker's coming.
void ThreadPool::lockstep(int slices, Index turns, void (*call)(const void*, int, Index), const void* task) {
  const auto progress = std::make_unique<Progress[]>(slices);
  Index longest_stall = 0;
  run(slices, 0, [=, &longest_stall, progress = progress.get()](int own) {
    constexpr int kPatience = 64;  // spins before the caller looks whether a turn has begun
    const auto take = [&](int slice, Index turn) {
      if (!progress[slice].claim(turn)) return false;
      call(task, slice, turn);
      progress[slice].ended.store(turn + 1, std::memory_order_release);
      return true;
    };
    const Index start = now();
    bool stands_in = false;
    for (Index turn = 0; turn < turns; ++turn) {
      take(own, turn);
      const int patience = std::exchange(stands_in, false) ? 0 : kPatience;
      Wait wait(start);
      for (int slice = 0, spins = 0; slice < slices; ++slice) {
        for (bool has_looked = own != 0; progress[slice].ended.load(std::memory_order_acquire) <= turn;
             ++spins) {
          if (has_looked || spins < patience) {
            wait.pause();
          } else {
            stands_in |= take(slice, turn);
            has_looked = true;
          }
        }
      }
      if (own == 0 && wait.stalled()) longest_stall = std::max(longest_stall, wait.waited());
    }
  });
  if (longest_stall) workers_->rest_after(longest_stall, now());
}

void ThreadPool::poll() {
  unchecked_ = 0;
  const Index time = now();
  if (next_poll_ && time < next_poll_) return;
  if (next_poll_) call_out([&] { host_.check_interrupt(); });
  next_poll_ = now() + kPollEvery;
}

}  // namespace bigru
