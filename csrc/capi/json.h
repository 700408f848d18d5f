// JSON, with the conversions that the library would make silently turned into errors.
#pragma once

#include <nlohmann/json.hpp>

#include "capi/errors.h"
#include "program/program.h"

namespace bigru::capi {

using Json = nlohmann::json;

inline Index integer(const Json& value) {
  require(value.is_number_integer(), "a value is not an integer");
  return value.get<Index>();
}

inline const Json::array_t& items(const Json& value) { return value.get_ref<const Json::array_t&>(); }
inline const std::string& text(const Json& value) { return value.get_ref<const std::string&>(); }

inline std::vector<Index> integers(const Json& values) {
  std::vector<Index> numbers;
  for (const Json& value : items(values)) numbers.push_back(integer(value));
  return numbers;
}

// Small enough that sums of a few such counts cannot overflow.
inline Index element_count(const std::vector<Index>& shape) {
  constexpr Index kMost = Index{1} << 40;
  Index bound = 1, count = 1;
  for (Index size : shape) {
    require(size >= 0 && size <= kMost / bound, "a shape is negative or too large");
    bound *= std::max<Index>(size, 1);
    count *= size;
  }
  return count;
}

// Returns read(). Whatever that finds wrong is the file's fault, and its message begins with `problem`.
template <class Read>
auto blaming_the_file(const std::string& problem, Read read) try {
  return read();
} catch (const Json::exception& error) {
  throw Error(BIGRU_BAD_FILE, problem + ": " + error.what());
} catch (const std::invalid_argument& error) {
  throw Error(BIGRU_BAD_FILE, problem + ": " + error.what());
}

}  // namespace bigru::capi
