// Batches, requests and settings from Python's objects. Everything here needs the GIL.
#pragma once

#include "cpu/executor.h"
#include "python/arrays.h"

namespace bigru::bindings {

// The Python objects that a batch or a request points into.
using Held = std::vector<py::object>;

Batch read_batch(const Program& program, py::handle batch, Held& held);
Ragged<Index> read_tokens(py::handle ragged);
// Only what the sampler needs.
Request read_sampling(py::handle request, Held& held);
Request read_request(py::handle request, Held& held);

// Whether each is a known setting, given as one number or None.
bool are_plain_settings(const py::dict& given);
// As `parse_settings` in `bigru_rt/_backends/pytorch/settings.py`. Returns the largest budget of tokens.
Index read_settings(Request& request, const py::dict& given, Index rows, bool always_samples,
                    py::handle draw_seed);

}  // namespace bigru::bindings
