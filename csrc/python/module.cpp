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
  py::list outputs = write_outputs(model.program(), session.sequences());
  if (std::unique_ptr<Workspace> workspace = model.engine->shelf.take_if_any()) {
    recycle(*workspace, session.sequences());
    workspace->trim();
    model.engine->shelf.put(std::move(workspace));
  }
  return py::make_tuple(outputs, write_faults(faults));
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

// A limit may be any Python integer.
Index limit(py::handle value) { return PyNumber_AsSsize_t(value.ptr(), nullptr); }

// `generate` for a few rows of token ids with plain settings, read here because Python takes as long to
// describe such a request as a small model takes to run it. None for any other request, and after a fault.
py::object generate_ids(const Model& model, py::handle source, const py::dict& given, py::handle signature,
                        py::handle limits, py::handle draw_seed) {
  if (!Array<Index>::check_(source) || model.program().input_symbols != 1) return py::none();
  const auto ids = py::reinterpret_borrow<Array<Index>>(source);
  const py::object bos_id = BIGRU_FIELD(signature, "bos_id");
  if (ids.ndim() != 2 || ids.size() == 0 || bos_id.is_none() || !are_plain_settings(given)) return py::none();
  const Index rows = ids.shape(0), length = ids.shape(1);
  if (rows > std::min(kChunkRows, limit(BIGRU_FIELD(limits, "max_rows")))) return py::none();
  if (length > limit(BIGRU_FIELD(limits, "max_length"))) return py::none();

  Request request;
  const Index most_tokens = read_settings(request, given, rows, false, draw_seed);
  if (most_tokens > limit(BIGRU_FIELD(limits, "max_new_tokens"))) return py::none();
  request.bos_id = bos_id.cast<Index>();
  request.pad_id = BIGRU_FIELD(signature, "pad_id").cast<Index>();
  for (py::handle token : BIGRU_FIELD(signature, "eos_ids")) request.eos.push_back(token.cast<Index>());
  const std::vector<Index> lengths(rows, length);
  const std::vector<float> tokens(ids.data(), ids.data() + ids.size());
  std::vector<RowFault> faults;
  const auto outputs = model.run([&](Executor& executor) {
    return generate(executor, {rows, lengths.data(), {tokens}}, request, faults);
  });
  if (faults.empty()) return write_decoded(outputs, request, faults);
  // The next try keeps the seed, since a new one would favour the outputs that cause no fault.
  given["seed"] = request.settings[0].seed;
  return py::none();
}

py::tuple parse_settings(const py::dtype& record, const py::dict& given, Index rows, bool always_samples,
                         py::handle draw_seed) {
  Request request;
  const Index most_tokens = read_settings(request, given, rows, always_samples, draw_seed);
  return py::make_tuple(write_records(request.settings, record), request.streams_count_up, most_tokens);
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

// Whether the containers hold these very objects, in order. Each is followed by the container itself.
bool holds_items(const py::list& containers, const py::list& items) {
  Py_ssize_t place = 0;
  const auto is_next = [&](PyObject* item) {
    return place < PyList_GET_SIZE(items.ptr()) && PyList_GET_ITEM(items.ptr(), place++) == item;
  };
  for (const py::handle container : containers) {
    if (PyDict_Check(container.ptr())) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(container.ptr(), &at, &key, &value);)
        if (!is_next(key) || !is_next(value)) return false;
    } else {
      for (const py::handle item : container)
        if (!is_next(item.ptr())) return false;
    }
    if (!is_next(container.ptr())) return false;
  }
  return true;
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

py::dict Model::release_constants() {
  py::dict released;
  for (Index i = 0; i < std::ssize(program().constants); ++i) {
    if (!engine->weights().replaces(i) || constants[i].is_none()) continue;
    released[py::int_(i)] = constants[i];
    constants[i] = py::none();
  }
  return released;
}

py::array Model::recover_constant(Index constant) const {
  require(engine->weights().replaces(constant), "the engine has no exact copy of this constant");
  Array<float> values(program().constants[constant].shape);
  engine->weights().recover(constant, values.mutable_data());
  return values;
}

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
      .def("generate_ids", generate_ids)
      .def("release_constants", &Model::release_constants)
      .def("recover_constant", &Model::recover_constant)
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
  bind_streams(module);

  module.def("parse_settings", parse_settings);
  module.def("sample", sample_logits);
  module.def("fingerprint", fingerprint_arrays);
  module.def("holds_items", holds_items);
  module.def("measure_limits", limits);
  module.def("return_free_memory", return_free_memory);
  module.def("instruction_sets", instruction_sets);
  // `os.environ` takes over a microsecond to miss a name, which is a tenth of a call of `sample`.
  module.def("getenv", [](const char* name) -> const char* { return std::getenv(name); });
  module.def("set_main_thread", PythonHost::set_main_thread);
}

}  // namespace bigru::bindings
