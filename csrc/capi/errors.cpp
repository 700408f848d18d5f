#include "capi/errors.h"

#include <charconv>
#include <cmath>
#include <cstdio>
#include <new>

#ifdef __GLIBCXX__
#include <cxxabi.h>
#endif

namespace bigru::capi {
namespace {

// Of a fixed size, since a lack of memory must be reported too.
thread_local char last_error[1024];

}  // namespace

bigru_status record(bigru_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

void refuse(const std::string& message) { throw std::invalid_argument(message); }

std::string in_words(double number) {
  char digits[400];  // for the largest double
  const bool is_whole = number == std::floor(number);
  const auto format = is_whole ? std::chars_format::fixed : std::chars_format::general;
  return {digits, std::to_chars(digits, std::end(digits), number, format).ptr};
}

bigru_status record_exception() {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status, error.what());
  } catch (const std::invalid_argument& error) {
    return record(BIGRU_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return record(BIGRU_OUT_OF_MEMORY, "there is not enough memory for this call");
  } catch (const std::length_error&) {
    return record(BIGRU_OUT_OF_MEMORY, "this call needs more memory than can be addressed");
  } catch (const std::exception& error) {
    return record(BIGRU_INTERNAL_ERROR, error.what());
#ifdef __GLIBCXX__
  } catch (const abi::__forced_unwind&) {  // pthread_cancel, which aborts the process if it is swallowed
    throw;
#endif
  } catch (...) {
    return record(BIGRU_INTERNAL_ERROR, "a callback threw an exception");
  }
}

}  // namespace bigru::capi

const char* bigru_last_error(void) { return bigru::capi::last_error; }

const char* bigru_version(void) { return BIGRU_VERSION; }
