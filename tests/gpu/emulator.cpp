// The CUDA kernels and their launchers as a library for the CPU.
#include "emulator.h"

#include "launchers.cuh"

// Returns an error message, or null.
extern "C" const char* launch(const char* kernel, const char* arguments, std::size_t size, bool backwards) {
  static std::string message;
  try {
    bigru::cuda::launch(kernel, {arguments, size}, emulator::Start{backwards});
    return nullptr;
  } catch (const std::exception& error) {
    for (emulator::Block& block : emulator::blocks)
      for (emulator::Fiber& fiber : block.fibers) fiber = {};
    return (message = error.what()).c_str();
  }
}
