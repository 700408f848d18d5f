// Running native work without the GIL, and calling back into Python from it.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "cpu/thread_pool.h"

namespace bigru::bindings {

namespace py = pybind11;

// Releases the GIL for its lifetime.
class PythonHost final : public Host {
 public:
  // `functions` is the list behind a program's host calls. The caller keeps it alive.
  explicit PythonHost(py::handle functions = {}) : functions_(functions), thread_(PyEval_SaveThread()) {}
  ~PythonHost() override { acquire(); }
  PythonHost(const PythonHost&) = delete;
  PythonHost& operator=(const PythonHost&) = delete;

  // Only this thread runs signal handlers, so the others need not ask for the GIL.
  static void set_main_thread(unsigned long ident);

  void check_interrupt() override;
  bool call(Index function, std::span<const Tensor> tensors, std::span<const Index> symbols) override;

 private:
  struct Holding;
  void acquire() noexcept;

  py::handle functions_;
  PyThreadState* thread_;
};

}  // namespace bigru::bindings
