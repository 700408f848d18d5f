// While one thread draws a lone row's token, the others begin the next step's recurrent product, which does
// not need that token. The sums are used only if the next step has the very state that they were made from.
#pragma once

#include <atomic>

#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace bigru {

class HeadStart {
 public:
  // The draw and the product must each take much longer than the threads take to meet.
  static bool pays(const ThreadPool& pool, Index vocabulary, Index weights) {
    return pool.threads() > 1 && vocabulary >= 2048 && weights >= 32768;
  }

  // A step's first recurrent layer gets the head start.
  void begin_step() { has_state_ = false; }
  bool is_taken() const { return has_state_; }

  // One step of that layer, less what was done ahead.
  void run_step(const Kernels& kernels, ThreadPool& pool, const RecurrentLayer& layer, const ProductRow& row,
                bool backwards, const Storage<char>* scratch);

  // Calls task(), which must neither throw nor use the pool, while the other threads work ahead.
  template <class Task>
  void work_during(const Kernels& kernels, ThreadPool& pool, const Storage<char>* scratch, const Task& task) {
    if (!has_state_ || !was_foreseen_) return task();
    alignas(128) std::atomic<bool> is_over = false;
    pool.run(pool.threads(), 0, [&, this, helpers = pool.threads() - 1, scratch](int slice) {
      if (slice > 0) return multiply_until(is_over, kernels, slice - 1, helpers, scratch[slice].data());
      task();
      is_over.store(true, std::memory_order_relaxed);
    });
  }

 private:
  void multiply_until(const std::atomic<bool>& is_over, const Kernels& kernels, Index helper, Index helpers,
                      void* scratch);
  Span share_of(int slice, int slices, Index blocks, const RecurrentLayer& layer) const;

  RecurrentLayer layer_{};
  bool has_state_ = false;
  bool was_foreseen_ = false;  // the last step began with the state that the one before had made
  Storage<float> hidden_, sums_;
  Storage<bool> is_done_;  // for each panel
};

}  // namespace bigru
