// The safetensors layout and checksum of `bigru_rt/_files/container.py`.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru::capi {

// The advice for a model file that Python can bring up to date.
constexpr const char* kHowToConvert = "convert it with `bigru-rt convert OLD_FILE NEW_FILE`";

struct StoredTensor {
  std::string dtype;
  std::vector<Index> shape;
  std::string_view bytes;  // in the file, and not aligned
};

struct Contents {
  std::string description;  // JSON
  std::map<std::string, StoredTensor> tensors;

  // Throws std::invalid_argument if there is no such tensor.
  std::string_view bytes_of(const std::string& name, std::string_view dtype) const;
};

// Throws an Error that begins with `name`, unless this is an undamaged file of that kind and the present
// version.
Contents read_container(const std::string& kind, std::string_view file, const std::string& name);
std::string write_container(const std::string& kind, const Contents& contents);

template <class T>
std::vector<T> values_of(std::string_view bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  return values;
}

}  // namespace bigru::capi
