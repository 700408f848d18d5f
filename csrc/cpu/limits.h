// What this machine gives the float32 product at best, to judge timings against.
#pragma once

#include "cpu/thread_pool.h"

namespace bigru {

struct Limits {
  double gigaflops;  // many lines on weights in the cache
  double gigabytes;  // a second: one line on `working_set` bytes of weights
};

Limits measure_limits(const Kernels& kernels, ThreadPool& pool, Index working_set);

}  // namespace bigru
