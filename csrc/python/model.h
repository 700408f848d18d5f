// The classes of the `bigru_rt._native` module.
#pragma once

#include "python/convert.h"
#include "python/requests.h"

namespace bigru::bindings {

// An engine, with the Python objects that it points into.
struct Model {
  Model(const py::object& source, const std::string& instruction_set, int threads, int format);

  const Program& program() const { return engine->program(); }

  // Lets go of the constants that the engine has exact copies of, and returns them by number.
  py::dict release_constants();
  py::array recover_constant(Index constant) const;

  // Returns work(executor), computed without the GIL.
  template <class Work>
  auto run(Work work) const {
    PythonHost host(functions);
    Executor executor(*engine, host);
    return work(executor);
  }

  py::list constants, functions;
  std::optional<Engine> engine;
};

void bind_session(py::module_& module);
void bind_batcher(py::module_& module);
void bind_streams(py::module_& module);

}  // namespace bigru::bindings
