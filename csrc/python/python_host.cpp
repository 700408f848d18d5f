#include "python/python_host.h"

#include <unistd.h>

#include <atomic>

namespace bigru::bindings {
namespace {

std::atomic<unsigned long> main_thread{0};

// Once the interpreter is shutting down, it ends a daemon thread that wants the GIL with pthread_exit.
// Unwinding through these frames would abort the process, so the thread waits for the exit instead.
template <class Call>
auto or_wait_for_exit(Call call) {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

}  // namespace

WithGil::WithGil() : state_(or_wait_for_exit(PyGILState_Ensure)) {}

py::object call_python(py::handle callee, const py::tuple& arguments) {
  PyObject* result = or_wait_for_exit([&] { return PyObject_CallObject(callee.ptr(), arguments.ptr()); });
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

PythonHost::~PythonHost() {
  or_wait_for_exit([&] { PyEval_RestoreThread(thread_); });
}

void PythonHost::set_main_thread(unsigned long ident) { main_thread = ident; }

void PythonHost::check_interrupt() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void PythonHost::call(Index function, std::span<Call> rows) {
  const WithGil gil;
  // Copies, since the callee may keep them. The results are checked here, so that they cannot overrun.
  py::list given;
  for (const Call& row : rows) {
    py::list operands, numbers;
    for (const Tensor& tensor : std::span(row.tensors).subspan(1)) {
      py::array_t<float> copy(std::vector<Index>(tensor.shape.begin(), tensor.shape.end()));
      std::copy_n(tensor.data, copy.size(), copy.mutable_data());
      operands.append(copy);
    }
    for (Index symbol : row.symbols) numbers.append(symbol);
    given.append(py::make_tuple(operands, numbers));
  }
  const py::list results = call_python(functions_[py::int_(function)], py::make_tuple(given));
  for (std::size_t k = 0; k < rows.size(); ++k) {
    const py::object result = results[k];
    if (!py::isinstance<py::array_t<float, py::array::c_style>>(result)) continue;
    const auto array = py::reinterpret_borrow<py::array_t<float>>(result);
    const Tensor& target = rows[k].tensors[0];
    rows[k].is_done = std::ranges::equal(std::span(array.shape(), array.ndim()), target.shape);
    if (rows[k].is_done) std::copy_n(array.data(), array.size(), target.data);
  }
}

}  // namespace bigru::bindings
