// A test of the engine that needs no Python, so that it runs under emulators and ThreadSanitizer.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru::selftest {

using Floats = std::vector<float>;

// Records a failure, and goes on.
void check(bool passed, const std::string& what);

inline Floats noise(Index n, float scale = 1) {
  static std::mt19937 generator(0);
  std::uniform_real_distribution<float> uniform(-scale, scale);
  Floats values(n);
  for (float& value : values) value = uniform(generator);
  return values;
}

void test_kernels(const Kernels& kernels);
void test_sampler(const Kernels& kernels);
void test_decoding(const Kernels& kernels);
void test_frames(const Kernels& kernels);
void test_batcher(const Kernels& kernels);
void test_history();
void test_thread_pool();

}  // namespace bigru::selftest
