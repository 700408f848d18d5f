// The one door to the GPU. It needs no CUDA header, so the host compiler can build the binding.
#pragma once

#include <cstdint>
#include <string_view>

namespace bigru::cuda {

// Queues a kernel on a stream of the current device. `arguments` holds its struct from arguments.h.
// Throws std::invalid_argument for bad arguments, and std::runtime_error if the launch fails.
void launch_on_stream(std::string_view kernel, std::string_view arguments, std::uintptr_t stream);

// The same on any device, until the kernel has ended.
void launch_and_wait(std::string_view kernel, std::string_view arguments, std::uintptr_t stream, int device);

// Lets the resident kernel have all the shared memory of a block on the current device. Returns its bytes.
int allow_shared_memory();

// A stream of the current device that does not wait for the default stream. It is never destroyed.
std::uintptr_t create_stream();

}  // namespace bigru::cuda
