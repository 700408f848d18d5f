#include "cpu/limits.h"

#include <chrono>
#include <vector>

#include "cpu/memory.h"

namespace bigru {
namespace {

constexpr Index kDepth = 512;

// Multiply-adds a nanosecond, in the best of several trials. Each thread has `panels` panels of its own.
double best_rate(const Kernels& kernels, ThreadPool& pool, Index rows, Index panels) {
  const Index threads = pool.threads(), width = threads * panels * 3 * kernels.lanes, pitch = kDepth + 16;
  // One panel more, since the kernel fetches ahead, and a fetch from an unmapped page is slow.
  const Index size = (width + 3 * kernels.lanes) * kDepth;
  Storage<std::uint32_t> words;
  words.reserve(size, 0, 0);
  std::fill_n(words.data(), size, 0x3c000000);  // 1/128
  const Matrix matrix{Format::Float32, words.data(), nullptr, width, kDepth, kDepth, threads * panels};
  std::vector<float> x(rows * pitch, 1.0f), addend(width);
  Storage<float> out(rows * (width + 16));
  std::vector<ProductRow> list;
  for (Index i = 0; i < rows; ++i)
    list.push_back({&x[i * pitch], nullptr, addend.data(), &out[i * (width + 16)]});

  using Clock = std::chrono::steady_clock;
  const Index once = rows * width * kDepth, repeats = ceil_div(threads * (Index{1} << 25), once);
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(100);
  double best = 0;
  for (int trial = 0; trial < 3 || Clock::now() < deadline; ++trial) {
    const Clock::time_point start = Clock::now();
    pool.run(pool.threads(), once * repeats, [&](int slice) {
      for (Index i = 0; i < repeats; ++i)
        kernels.linear(matrix, Function::Copy,
                       {list.data(), rows, slice * panels, (slice + 1) * panels, false, nullptr});
    });
    const std::chrono::duration<double, std::nano> time = Clock::now() - start;
    best = std::max(best, static_cast<double>(once * repeats) / time.count());
  }
  return best;
}

}  // namespace

Limits measure_limits(const Kernels& kernels, ThreadPool& pool, Index working_set) {
  const Index panel_bytes = 3 * kernels.lanes * kDepth * Index{sizeof(float)};
  const Index panels = std::max<Index>(working_set / panel_bytes / pool.threads(), 1);
  return {2 * best_rate(kernels, pool, 48, 2), sizeof(float) * best_rate(kernels, pool, 1, panels)};
}

}  // namespace bigru
