// Running native work without the GIL, and calling back into Python from it.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "cpu/thread_pool.h"

namespace bigru::bindings {

namespace py = pybind11;

// Holds the GIL for its lifetime, on a thread that Python knows.
class WithGil {
 public:
  WithGil();
  ~WithGil() { PyGILState_Release(state_); }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  PyGILState_STATE state_;
};

// callee(*arguments), in a way that is safe while the interpreter exits.
py::object call_python(py::handle callee, const py::tuple& arguments);

// Releases the GIL for its lifetime.
class PythonHost final : public Host {
 public:
  // `functions` is the list behind a program's host calls. The caller keeps it alive.
  explicit PythonHost(py::handle functions = {}) : functions_(functions), thread_(PyEval_SaveThread()) {}
  ~PythonHost() override;
  PythonHost(const PythonHost&) = delete;
  PythonHost& operator=(const PythonHost&) = delete;

  // Only this thread runs signal handlers, so the others need not ask for the GIL.
  static void set_main_thread(unsigned long ident);

  void check_interrupt() override;
  void call(Index function, std::span<Call> rows) override;

 private:
  py::handle functions_;
  PyThreadState* thread_;
};

}  // namespace bigru::bindings
