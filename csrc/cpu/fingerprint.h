// A quick hash of contents, to notice edited weights. It is no defence against an adversary.
#pragma once

#include <cstddef>

#include "cpu/thread_pool.h"

namespace bigru {

// The same for any number of threads.
std::uint64_t fingerprint(ThreadPool& pool, std::span<const std::span<const std::byte>> arrays);

}  // namespace bigru
