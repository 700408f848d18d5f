// Aligned, uninitialised storage.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "cpu/kernels/kernels.h"

namespace bigru {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

constexpr Index kHugePage = 2 << 20;

// glibc keeps the large blocks that loading has freed, which can be several times a model's size.
inline void return_free_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

template <class T>
class Storage {
 public:
  Storage() = default;
  explicit Storage(Index count) { reserve(count); }
  Storage(Storage&& other) noexcept { *this = std::move(other); }
  Storage& operator=(Storage&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }

  T* data() const { return data_.get(); }
  T& operator[](Index i) const { return data_.get()[i]; }
  Index capacity() const { return capacity_; }
  Index bytes() const { return capacity_ * Index{sizeof(T)}; }

  // Makes room for `count` values, keeping the first `keep`. Afterwards data() is never null.
  // Above `huge_from` bytes it takes huge pages, but for a last one that would waste much.
  void reserve(Index count, Index keep = 0, Index huge_from = kHugePage) {
    if (data_ && count <= capacity_) return;
    const Index wanted = count * Index{sizeof(T)} + 1, alignment = wanted > huge_from ? kHugePage : 64;
    const Index most_waste = std::min(kHugePage / 2, wanted / 8);
    const Index huge =
        alignment == kHugePage ? std::max<Index>((wanted + most_waste) / kHugePage, 1) * kHugePage : 0;
    const Index size = std::max(wanted, huge);
    void* memory = nullptr;
    if (posix_memalign(&memory, alignment, size) != 0) throw std::bad_alloc();
    std::unique_ptr<T, Free> fresh(static_cast<T*>(memory));
#ifdef MADV_HUGEPAGE
    if (huge) madvise(fresh.get(), huge, MADV_HUGEPAGE);  // only a hint
#endif
    if (keep > 0) std::memcpy(fresh.get(), data(), keep * sizeof(T));
    data_ = std::move(fresh);
    capacity_ = count;
  }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
  Index capacity_ = 0;
};

}  // namespace bigru
