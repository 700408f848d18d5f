// The `bigru_rt._native` module. `bigru_rt/_native.pyi` lists what it offers.
#include <pybind11/stl.h>

#include "cpu/fingerprint.h"
#include "cpu/kernels/dispatch.h"
#include "cpu/limits.h"
#include "python/model.h"

namespace bigru::bindings {
namespace {

py::tuple forward(const Model& model, py::handle source) {
  Held held;
  Batch batch = read_batch(model.program(), source, held);
  Session session = model.run([&](Executor& executor) { return Session(executor, batch, batch.rows); });
  std::vector<RowFault> faults;
  session.take_faults(faults);
  return py::make_tuple(write_outputs(model.program(), session.sequences()), write_faults(faults));
}

py::tuple generate_batch(const Model& model, py::handle given_batch, py::handle given_request) {
  Held held;
  Batch batch = read_batch(model.program(), given_batch, held);
  const Request request = read_request(given_request, held);
  std::vector<RowFault> faults;
  const auto outputs =
      model.run([&](Executor& executor) { return generate(executor, std::move(batch), request, faults); });
  return write_decoded(outputs, request, faults);
}

// Returns work(pool), computed without the GIL.
template <class Work>
auto with_pool(int threads, Work work) {
  PythonHost host;
  ThreadPool pool(threads, host);
  return work(pool);
}

py::tuple sample_logits(py::handle given, py::handle source, const std::string& instruction_set,
                        int threads) {
  const Array<float> logits = as_array<float>(given);
  require(logits.ndim() == 2, "the logits must be a matrix");
  const Index rows = logits.shape(0), vocabulary = logits.shape(1);
  Held held;
  const Request request = read_sampling(source, held);
  const std::vector<Draw> draws = with_pool(threads, [&](ThreadPool& pool) {
    return sample(kernels_named(instruction_set), pool, logits.data(), rows, vocabulary, request);
  });
  Array<Index> tokens(rows), kept(rows);
  std::vector<RowFault> faults;
  for (Index i = 0; i < rows; ++i) {
    tokens.mutable_data()[i] = draws[i].token;
    kept.mutable_data()[i] = draws[i].kept;
    if (draws[i].cause != Cause::None) faults.push_back({i, {draws[i].cause}});
  }
  return py::make_tuple(tokens, kept, write_faults(faults));
}

std::uint64_t fingerprint_arrays(std::vector<py::array> arrays, int threads) {
  std::vector<std::span<const std::byte>> contents;
  for (py::array& array : arrays) {
    if (!(array.flags() & py::array::c_style)) array = array.attr("copy")("C");
    contents.emplace_back(static_cast<const std::byte*>(array.data()), array.nbytes());
  }
  return with_pool(threads, [&](ThreadPool& pool) { return fingerprint(pool, contents); });
}

std::pair<double, double> limits(const std::string& instruction_set, int threads, Index working_set) {
  require(working_set <= Index{1} << 40, "the working set is too large");
  const auto [gigaflops, gigabytes] = with_pool(threads, [&](ThreadPool& pool) {
    return measure_limits(kernels_named(instruction_set), pool, working_set);
  });
  return {gigaflops, gigabytes};
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
  return names;
}

}  // namespace

Model::Model(const py::object& source, const std::string& instruction_set, int threads, int format)
    : functions(source.attr("functions")) {
  require(format >= 0 && format <= static_cast<int>(Format::Bfloat16Dot), "unknown precision");
  Program program = read_program(source, constants);
  const Kernels& kernels = kernels_named(instruction_set);
  const PythonHost host;
  engine.emplace(std::move(program), kernels, threads, Format(format));
}

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const std::bad_alloc&) {
      PyErr_SetString(PyExc_MemoryError, "there is not enough memory for this request");
    }
  });

  py::class_<Model, std::shared_ptr<Model>>(module, "Model")
      .def(py::init<const py::object&, const std::string&, int, int>())
      .def("forward", forward)
      .def("generate", generate_batch)
      .def("cost",
           [](const Model& model) {
             const Engine::Cost cost = model.engine->cost();
             return py::make_tuple(cost.total_bytes, cost.step_bytes, cost.screened_bytes);
           })
      .def("draws", [](const Model& model) {
        const Engine::Counters& counters = model.engine->counters;
        return py::make_tuple(counters.dense.load(), counters.screened.load(), counters.rescored.load());
      });
  bind_session(module);
  bind_batcher(module);

  module.def("parse_settings", parse_settings);
  module.def("sample", sample_logits);
  module.def("fingerprint", fingerprint_arrays);
  module.def("measure_limits", limits);
  module.def("instruction_sets", instruction_sets);
  // `os.environ` takes over a microsecond to miss a name, which is a tenth of a call of `sample`.
  module.def("getenv", [](const char* name) -> const char* { return std::getenv(name); });
  module.def("set_main_thread", PythonHost::set_main_thread);
}

}  // namespace bigru::bindings
