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

// `parse_settings` in `bigru_rt/_backends/pytorch/settings.py` says what this does.
py::tuple parse_settings(const py::dtype& record, const py::dict& given, Index rows, bool always_samples,
                         py::handle draw_seed);

}  // namespace bigru::bindings
