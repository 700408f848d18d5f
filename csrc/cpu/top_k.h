// The best values of a vector, in order.
#pragma once

#include "cpu/kernels/kernels.h"

namespace bigru {

// NaN counts as the largest value, and ties go to the lowest index. n is at most 2^24, and k in [1, n].
// `scratch` has room for k keys.
void top_k(const float* x, Index n, Index k, bool largest, std::uint64_t* scratch, float* values,
           float* indices);

}  // namespace bigru
