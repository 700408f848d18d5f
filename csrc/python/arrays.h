// Between NumPy's arrays and the engine's memory. Everything here needs the GIL.
#pragma once

#include "program/program.h"
#include "python/python_host.h"

namespace bigru::bindings {

// Looks an attribute up by an interned name, made once for each use of the macro.
#define BIGRU_FIELD(object, name)                                       \
  [&] {                                                                 \
    static PyObject* const interned = PyUnicode_InternFromString(name); \
    return py::getattr(object, interned);                               \
  }()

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

// From an array of numbers, or of records that are laid out as T is. None is empty.
template <class T>
std::vector<T> read_vector(py::handle object) {
  if (object.is_none()) return {};
  if constexpr (std::is_arithmetic_v<T>) {
    const Array<T> array = as_array<T>(object);
    return {array.data(), array.data() + array.size()};
  } else {
    py::array array = py::reinterpret_borrow<py::object>(object);
    if (!(array.flags() & py::array::c_style)) array = py::array::ensure(array, py::array::c_style);
    require(array && array.itemsize() == sizeof(T) && array.dtype().has_fields(),
            "an array holds the wrong records");
    std::vector<T> records(array.size());
    if (!records.empty()) std::memcpy(static_cast<void*>(records.data()), array.data(), array.nbytes());
    return records;
  }
}

template <class T>
py::array write_records(const std::vector<T>& records, const py::dtype& dtype) {
  require(dtype.itemsize() == sizeof(T), "the records have another size");
  py::array array(dtype, std::ssize(records));
  if (!records.empty()) std::memcpy(array.mutable_data(), records.data(), array.nbytes());
  return array;
}

}  // namespace bigru::bindings
