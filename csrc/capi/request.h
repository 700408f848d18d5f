// From `bigru_settings` to the engine's request, by the rules of `bigru_rt/_runtime/requests.py`.
#pragma once

#include "capi/inputs.h"

namespace bigru::capi {

// The caller's settings, with the defaults for what it leaves out.
bigru_settings read_settings(const bigru_settings* settings);

// For `rows * num_samples` sequences. It has no callbacks.
Request make_request(const Model& model, const bigru_settings& settings, Index rows);

}  // namespace bigru::capi
