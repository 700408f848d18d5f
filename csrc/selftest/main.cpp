#include <cstdio>

#include "cpu/float_mode.h"
#include "cpu/kernels/dispatch.h"
#include "selftest/selftest.h"

namespace {
int checks = 0, failures = 0;
}

void bigru::selftest::check(bool passed, const std::string& what) {
  ++checks;
  if (!passed && ++failures <= 20) std::printf("FAILED: %s\n", what.c_str());
}

// An argument names the instruction set that must come out as the fastest.
int main(int count, char** arguments) {
  using namespace bigru::selftest;
  const bigru::FloatMode mode;
  const auto supported = bigru::supported_kernels();
  if (count > 1) check(supported[0]->name == std::string(arguments[1]), "the choice of instruction set");
  for (const bigru::Kernels* kernels : supported) {
    std::printf("%s\n", kernels->name);
    test_kernels(*kernels);
    test_sampler(*kernels);
    test_decoding(*kernels);
  }
  test_frames(*supported[0]);
  test_batcher(*supported[0]);
  test_history();
  test_thread_pool();
  std::printf("%d checks, %d failed\n", checks, failures);
  return failures != 0;
}
