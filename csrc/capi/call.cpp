#include "capi/call.h"

#include "capi/options.h"

namespace bigru::capi {

constexpr bigru_call_options kCallDefaults = {sizeof(bigru_call_options), 0, nullptr, nullptr};

Call::Call(const bigru_call_options* options)
    : options_(read_options(options, kCallDefaults, "bigru_call_options")) {}

void Call::check_interrupt() {
  if (options_.should_cancel) cancel_if(options_.should_cancel(options_.user_data));
}

void Call::cancel_if(int answer) {
  if (answer) throw Error(BIGRU_CANCELLED, "a callback cancelled the call");
}

}  // namespace bigru::capi

void bigru_call_options_init(bigru_call_options* options, size_t size) {
  bigru::capi::init_options(options, size, bigru::capi::kCallDefaults);
}
