#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "device.h"
#include "intrinsics.cuh"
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

  // The launch fails unless all blocks can run at once.
  template <class Arguments>
  void together(void (*kernel)(Arguments), unsigned blocks, int threads, int shared_bytes,
                Arguments arguments) const {
    void* pointer = &arguments;
    check(cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads),
                                      &pointer, shared_bytes, stream));
  }

  cudaStream_t stream;
};

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&callers_));
    if (callers_ != device_) check(cudaSetDevice(device_));
  }
  ~OnDevice() {
    if (callers_ != device_) cudaSetDevice(callers_);
  }

 private:
  int device_, callers_;
};

}  // namespace

void launch_on_stream(std::string_view kernel, std::string_view arguments, std::uintptr_t stream) {
  launch(kernel, arguments, StartOnStream{reinterpret_cast<cudaStream_t>(stream)});
}

void launch_and_wait(std::string_view kernel, std::string_view arguments, std::uintptr_t stream, int device) {
  const OnDevice guard(device);
  launch_on_stream(kernel, arguments, stream);
  check(cudaStreamSynchronize(reinterpret_cast<cudaStream_t>(stream)));
}

int allow_shared_memory() {
  int device, bytes;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncSetAttribute(resident_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  return bytes;
}

std::uintptr_t create_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return reinterpret_cast<std::uintptr_t>(stream);
}

}  // namespace bigru::cuda
