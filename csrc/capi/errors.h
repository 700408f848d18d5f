// How exceptions become a status and a message at the library's edge.
#pragma once

#include <span>
#include <stdexcept>
#include <string>

#include "bigru.h"

namespace bigru::capi {

// Anything but a bad argument, which is std::invalid_argument as in the engine.
struct Error : std::runtime_error {
  Error(bigru_status status, const std::string& message) : std::runtime_error(message), status(status) {}

  bigru_status status;
};

[[noreturn]] void refuse(const std::string& message);

// With all the digits that it needs, and no more.
std::string in_words(double number);

// Keeps the message for bigru_last_error, without allocating, and returns the status.
bigru_status record(bigru_status status, const char* message);
// The same, for the exception that is being handled.
bigru_status record_exception();

template <class Work>
bigru_status guarded(Work work) {
  try {
    work();
    return BIGRU_OK;
  } catch (...) {
    return record_exception();
  }
}

template <class T>
T& given(T* pointer, const char* name) {
  if (!pointer) refuse(std::string(name) + " is NULL");
  return *pointer;
}

template <class T>
std::span<T> given(T* items, std::size_t count, const char* name) {
  return {count ? &given(items, name) : nullptr, count};
}

}  // namespace bigru::capi
