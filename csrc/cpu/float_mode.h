// The floating-point control state that the kernels assume, set for a scope.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace bigru {

class FloatMode {
 public:
#if defined(__x86_64__)
  using State = unsigned;
  static constexpr State kKernels = 0x9fc0;  // round to nearest, no traps, denormals are zero
  static State get() { return _mm_getcsr(); }
  static void set(State state) { _mm_setcsr(state); }
#else
  struct State {
    std::uint64_t control, status;
  };
  static constexpr State kKernels = {1 << 24, 0};
  static State get() {
    State state;
    asm volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(state.control), "=r"(state.status));
    return state;
  }
  static void set(State state) {
    asm volatile("msr fpcr, %0\n\tmsr fpsr, %1" : : "r"(state.control), "r"(state.status) : "memory");
  }
#endif

  explicit FloatMode(State state = kKernels) : outer_(get()) { set(state); }
  ~FloatMode() { set(outer_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

  State outer() const { return outer_; }

 private:
  State outer_;
};

}  // namespace bigru
