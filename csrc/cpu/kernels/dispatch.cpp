#include "cpu/kernels/dispatch.h"

#include <stdexcept>

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace bigru {

namespace tables {
extern const Kernels avx512_bf16, avx512_vnni, avx512, avx2, sse2, neon_bf16, neon_dot, neon;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16")) found.push_back(&tables::avx512_bf16);
  if (vnni) found.push_back(&tables::avx512_vnni);
  if (avx512) found.push_back(&tables::avx512);
  if (avx2) found.push_back(&tables::avx2);
  found.push_back(&tables::sse2);
#else
#if defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (dot && getauxval(AT_HWCAP2) & HWCAP2_BF16) found.push_back(&tables::neon_bf16);
  if (dot) found.push_back(&tables::neon_dot);
#elif defined(__APPLE__)
  found.push_back(&tables::neon_dot);
#endif
  found.push_back(&tables::neon);
#endif
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor has no instruction set named '" + name + "'");
}

}  // namespace bigru
