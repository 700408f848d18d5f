// Programs from Python's objects, and results to them. Everything here needs the GIL.
#pragma once

#include "python/arrays.h"
#include "session/session.h"

namespace bigru::bindings {

// From a `native.program.Program`. The constants' arrays are appended to `held`.
Program read_program(py::handle program, py::list& held);

// The fields of a `Fault` for each.
py::list write_faults(const std::vector<RowFault>& faults);
// The fields of a `Decoded`.
py::tuple write_decoded(const std::vector<Output>& outputs, const Request& request,
                        const std::vector<RowFault>& faults);
py::list write_outputs(const Program& program, std::span<const Sequence> sequences);
py::list write_hypotheses(const std::vector<std::vector<Hypothesis>>& rows);

}  // namespace bigru::bindings
