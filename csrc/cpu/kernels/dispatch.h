// Which kernel tables this processor can run.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru {

// The fastest comes first.
std::vector<const Kernels*> supported_kernels();

// Throws std::invalid_argument unless the name is among the supported ones.
const Kernels& kernels_named(const std::string& name);

}  // namespace bigru
