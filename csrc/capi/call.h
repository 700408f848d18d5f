// What `bigru_call_options` asks of a call.
#pragma once

#include "capi/errors.h"
#include "cpu/thread_pool.h"

namespace bigru::capi {

// The engine's host for one call, which asks the caller whether to go on.
class Call : public Host {
 public:
  explicit Call(const bigru_call_options* options);

  std::uint64_t seed() const { return options_.seed; }
  void check_interrupt() override;

 protected:
  Call(std::uint64_t seed, void* user_data, int (*should_cancel)(void*))
      : options_{sizeof options_, seed, user_data, should_cancel} {}

  static void cancel_if(int answer);

 private:
  bigru_call_options options_;
};

}  // namespace bigru::capi
