#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "device.h"
#include "launchers.cuh"

namespace bigru::cuda {
namespace {

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  // The error's name lets the caller tell a lack of memory from anything else.
  throw std::runtime_error(std::string(cudaGetErrorName(error)) + ": " + cudaGetErrorString(error));
}

struct StartOnStream {
  template <class... Arguments>
  void operator()(void (*kernel)(Arguments...), dim3 blocks, int threads, Arguments... arguments) const {
    void* pointers[] = {&arguments...};
    check(
        cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, dim3(threads), pointers, 0, stream));
  }

  cudaStream_t stream;
};

}  // namespace

void launch_on_stream(std::string_view kernel, std::string_view arguments, std::uintptr_t stream) {
  launch(kernel, arguments, StartOnStream{reinterpret_cast<cudaStream_t>(stream)});
}

std::uintptr_t create_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return reinterpret_cast<std::uintptr_t>(stream);
}

}  // namespace bigru::cuda
