// The safetensors layout and checksum that `bigru_rt/_files/container.py` writes.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru::capi {

struct StoredTensor {
  std::string dtype;
  std::vector<Index> shape;
  std::string_view bytes;  // in the file, and not aligned
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Throws an Error that begins with `name`, unless this is an undamaged model file of the present version.
StoredTensors read_container(std::string_view file, const std::string& name);

// The advice for a file that Python can bring up to date.
constexpr const char* kHowToConvert = "convert it with `bigru-rt convert OLD_FILE NEW_FILE`";

}  // namespace bigru::capi
