// Option structs that a caller may have compiled against an older or a newer header.
#pragma once

#include <algorithm>
#include <cstring>

#include "capi/errors.h"

namespace bigru::capi {

template <class Options>
void init_options(Options* options, std::size_t size, const Options& defaults) {
  if (!options || size < sizeof size) return;
  std::memset(options, 0, size);
  std::memcpy(options, &defaults, std::min(size, sizeof defaults));
  std::memcpy(options, &size, sizeof size);
}

// Fields that the caller's header lacks keep their defaults. Those that only it has must not be set.
template <class Options>
Options read_options(const Options* options, Options defaults, const char* type) {
  constexpr std::size_t kLargest = 4096;
  if (!options) return defaults;
  std::size_t size;
  std::memcpy(&size, options, sizeof size);
  if (size < sizeof size || size > kLargest || size % sizeof size)
    refuse(std::string("the ") + type + " were not set up by " + type + "_init");
  const std::span bytes(reinterpret_cast<const char*>(options), size);
  const std::size_t known = std::min(size, sizeof defaults);
  if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; }))
    throw Error(BIGRU_UNSUPPORTED, std::string("the ") + type + " set a field that needs a newer library");
  std::memcpy(&defaults, options, known);
  return defaults;
}

}  // namespace bigru::capi
