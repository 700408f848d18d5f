// Between Python's objects and the engine's. Everything here needs the GIL.
#pragma once

#include "python/python_host.h"
#include "session/beam.h"
#include "session/decode.h"

namespace bigru::bindings {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

// The object itself where it already is such an array, which is much quicker to find than to convert.
template <class T>
Array<T> as_array(py::handle object) {
  if (Array<T>::check_(object)) return py::reinterpret_borrow<Array<T>>(object);
  return Array<T>(py::reinterpret_borrow<py::object>(object));
}

template <class T>
Array<T> to_array(const T* data, std::vector<Index> shape) {
  Array<T> array(std::move(shape));
  std::copy_n(data, array.size(), array.mutable_data());
  return array;
}

// A Batch, with the arrays that it points into.
struct HeldBatch {
  HeldBatch(const Program& program, py::handle batch);
  HeldBatch(const Program& program, py::handle given_symbols, py::handle given_columns);

  Array<Index> symbols;
  std::vector<Array<float>> columns;
  Batch batch;
};

// From a `native.program.Program`. The constants' arrays are appended to `held`.
Program read_program(py::handle program, py::list& held);
Ragged<Index> read_tokens(py::handle ragged);
Request read_request(py::handle request);

// Tuples of row, cause and detail.
py::list write_faults(const std::vector<RowFault>& faults);
// The fields of a `Decoded`.
py::tuple write_decoded(const std::vector<Output>& outputs, const Request& request,
                        const std::vector<RowFault>& faults);
py::list write_outputs(const Program& program, std::span<const Row> rows);
py::list write_hypotheses(const std::vector<std::vector<Hypothesis>>& rows);

}  // namespace bigru::bindings
