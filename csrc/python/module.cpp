// The `bigru_rt._native` module. `bigru_rt/_native.pyi` lists what it offers.
#include <pybind11/stl.h>

#include "cpu/fingerprint.h"
#include "cpu/kernels/dispatch.h"
#include "cpu/limits.h"
#include "python/convert.h"

namespace bigru::bindings {
namespace {

// An engine, with the Python objects that it points into.
struct Model {
  Model(const py::object& source, const std::string& instruction_set, int threads, int format)
      : functions(source.attr("functions")) {
    require(format >= 0 && format <= static_cast<int>(Format::Bfloat16Dot), "unknown precision");
    Program program = read_program(source, constants);
    const Kernels& kernels = kernels_named(instruction_set);
    const PythonHost host;
    engine.emplace(std::move(program), kernels, threads, Format(format));
  }

  const Program& program() const { return engine->program(); }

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

class State {
 public:
  State(std::shared_ptr<const Model> model, Index count) : model(std::move(model)), rows_(count) {}

  // The rows, for one caller at a time. The GIL guards the flag.
  class Lease {
   public:
    explicit Lease(State& state) : rows(state.rows_), busy_(state.busy_) {
      if (busy_) throw std::runtime_error("this state is in use by another call");
      busy_ = true;
    }
    ~Lease() { busy_ = false; }

    std::vector<RowFault> faults() const {
      std::vector<RowFault> found;
      report_faults(rows, 0, found);
      return found;
    }

    const std::span<Row> rows;

   private:
    bool& busy_;
  };

  Index size() const { return std::ssize(rows_); }

  const std::shared_ptr<const Model> model;

 private:
  std::vector<Row> rows_;
  bool busy_ = false;
};

struct Stream {
  Stream(std::shared_ptr<State> rows, py::handle source)
      : state(std::move(rows)), request(read_request(source)) {
    request.validate(state->size(), state->model->program().vocabulary);
    const FloatMode mode;
    decoding.emplace(state->model->program(), request, State::Lease(*state).rows, 0);
  }

  py::tuple run(Index steps) {
    const State::Lease lease(*state);
    std::vector<Output> outputs(lease.rows.size());
    state->model->run([&](Executor& executor) { decoding->run(executor, steps, outputs); });
    return write_decoded(outputs, request, lease.faults());
  }

  std::shared_ptr<State> state;
  Request request;
  std::optional<Decoding> decoding;
};

std::shared_ptr<State> start(const std::shared_ptr<Model>& model, py::handle source) {
  HeldBatch held(model->program(), source);
  auto state = std::make_shared<State>(model, held.batch.rows);
  const State::Lease lease(*state);
  model->run([&](Executor& executor) { executor.prefill(lease.rows, held.batch); });
  return state;
}

py::tuple prefill(const std::shared_ptr<Model>& model, py::handle batch) {
  const std::shared_ptr<State> state = start(model, batch);
  return py::make_tuple(state, write_faults(State::Lease(*state).faults()));
}

py::tuple forward(const std::shared_ptr<Model>& model, py::handle batch) {
  const std::shared_ptr<State> state = start(model, batch);
  const State::Lease lease(*state);
  return py::make_tuple(write_outputs(model->program(), lease.rows), write_faults(lease.faults()));
}

py::tuple generate_held(const Model& model, HeldBatch held, const Request& request) {
  std::vector<RowFault> faults;
  const auto outputs = model.run(
      [&](Executor& executor) { return generate(executor, std::move(held.batch), request, faults); });
  return write_decoded(outputs, request, faults);
}

py::tuple generate_batch(const Model& model, py::handle batch, py::handle request) {
  return generate_held(model, HeldBatch(model.program(), batch), read_request(request));
}

void reseed(Request& request, std::optional<std::uint64_t> seed) {
  for (Settings& settings : request.settings) settings.seed = seed.value_or(settings.seed);
}

py::tuple repeat(const Model& model, Request request, py::handle symbols, py::handle ids,
                 std::optional<std::uint64_t> seed) {
  reseed(request, seed);
  return generate_held(model, HeldBatch(model.program(), symbols, py::make_tuple(ids)), request);
}

py::tuple step_rows(State& state, py::handle source) {
  const State::Lease lease(state);
  const Array<Index> tokens = as_array<Index>(source);
  require(tokens.size() == state.size(), "there must be one token for each row");
  Array<float> scores({state.size(), state.model->program().vocabulary});
  state.model->run([&, out = scores.mutable_data()](Executor& executor) {
    step(executor, lease.rows, tokens.data(), out);
  });
  return py::make_tuple(scores, write_faults(lease.faults()));
}

py::list feed_rows(State& state, py::handle source) {
  const State::Lease lease(state);
  const Ragged<Index> tokens = read_tokens(source);
  require(tokens.fits(state.size()), "the tokens do not match the rows");
  state.model->run([&](Executor& executor) { feed(executor, lease.rows, 0, tokens); });
  return write_faults(lease.faults());
}

py::tuple score_rows(State& state, py::handle fed, py::handle wanted) {
  const State::Lease lease(state);
  const Ragged<Index> tokens = read_tokens(fed), targets = read_tokens(wanted);
  Array<float> logprobs(std::ssize(targets.data));
  state.model->run([&, out = logprobs.mutable_data()](Executor& executor) {
    score(executor, lease.rows, tokens, targets, out);
  });
  return py::make_tuple(logprobs, write_faults(lease.faults()));
}

std::shared_ptr<State> select_rows(State& state, py::handle source) {
  const Array<Index> picks = as_array<Index>(source);
  auto chosen = std::make_shared<State>(state.model, picks.size());
  const State::Lease from(state), to(*chosen);
  for (Index i = 0; i < picks.size(); ++i) {
    require(picks.data()[i] >= 0 && picks.data()[i] < state.size(), "there is no such row");
    to.rows[i].copy(from.rows[picks.data()[i]]);
  }
  return chosen;
}

py::tuple search_rows(State& state, py::handle source, Index width, double length_penalty) {
  const State::Lease lease(state);
  const Request request = read_request(source);
  std::vector<RowFault> faults;
  const auto found = state.model->run([&](Executor& executor) {
    return beam_search(executor, lease.rows, request, width, length_penalty, faults);
  });
  return py::make_tuple(write_hypotheses(found), write_faults(faults));
}

const std::vector<View>& slots_of(const State& state, const Row& row) {
  return row.layout->exposed(state.model->program().section(Phase::Start), Role::Slots);
}

py::list read_slots(State& state) {
  const State::Lease lease(state);
  py::list all;
  for (const Row& row : lease.rows) {
    if (!row.alive() || !row.fed) {
      all.append(py::none());
      continue;
    }
    py::list slots;
    for (const View& view : slots_of(state, row))
      slots.append(to_array<float>(row.at(view), {view.shape().begin(), view.shape().end()}));
    all.append(slots);
  }
  return all;
}

void write_slots(State& state, const std::vector<std::optional<std::vector<Array<float>>>>& all) {
  const State::Lease lease(state);
  require(all.size() == lease.rows.size(), "the saved state has another number of rows");
  for (std::size_t i = 0; i < all.size(); ++i) {
    Row& row = lease.rows[i];
    if (!all[i] || !row.alive()) continue;
    const std::vector<View>& views = slots_of(state, row);
    require(all[i]->size() == views.size(), "the saved state has another number of tensors");
    for (std::size_t k = 0; k < views.size(); ++k) {
      const Array<float>& slot = (*all[i])[k];
      require(std::ranges::equal(std::span(slot.shape(), slot.ndim()), views[k].shape()),
              "a tensor of the saved state has the wrong shape");
      std::copy_n(slot.data(), slot.size(), row.at(views[k]));
    }
    row.fed = true;
  }
}

// Returns work(pool), computed without the GIL.
template <class Work>
auto with_pool(int threads, Work work) {
  PythonHost host;
  ThreadPool pool(threads, host);
  return work(pool);
}

py::tuple sample_logits(py::handle given, py::handle source, const std::string& instruction_set, int threads,
                        std::optional<std::uint64_t> seed) {
  const Array<float> logits = as_array<float>(given);
  require(logits.ndim() == 2, "the logits must be a matrix");
  const Index rows = logits.shape(0), vocabulary = logits.shape(1);
  Request request = read_request(source);
  reseed(request, seed);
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

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const std::bad_alloc&) {
      PyErr_SetString(PyExc_MemoryError, "there is not enough memory for this request");
    }
  });

  py::class_<Request>(module, "ReadRequest", py::module_local()).def(py::init(&read_request));
  py::class_<Model, std::shared_ptr<Model>>(module, "Model")
      .def(py::init<const py::object&, const std::string&, int, int>())
      .def("forward", forward)
      .def("prefill", prefill)
      .def("generate", generate_batch)
      .def("repeat", repeat)
      .def("cost",
           [](const Model& model) {
             const Engine::Cost cost = model.engine->cost();
             return py::make_tuple(cost.total_bytes, cost.step_bytes, cost.screened_bytes);
           })
      .def("draws", [](const Model& model) {
        const Engine::Counters& counters = model.engine->counters;
        return py::make_tuple(counters.dense.load(), counters.screened.load(), counters.rescored.load());
      });
  py::class_<State, std::shared_ptr<State>>(module, "State")
      .def("__len__", &State::size)
      .def("step", step_rows)
      .def("feed", feed_rows)
      .def("score", score_rows)
      .def("select", select_rows)
      .def("beam_search", search_rows)
      .def("read_slots", read_slots)
      .def("write_slots", write_slots);
  py::class_<Stream>(module, "Stream")
      .def(py::init<std::shared_ptr<State>, py::handle>())
      .def("run", &Stream::run);

  module.def("sample", sample_logits);
  module.def("fingerprint", fingerprint_arrays);
  module.def("measure_limits", limits);
  module.def("instruction_sets", instruction_sets);
  // `os.environ` takes over a microsecond to miss a name, which is a tenth of a call of `sample`.
  module.def("getenv", [](const char* name) -> const char* { return std::getenv(name); });
  module.def("set_main_thread", PythonHost::set_main_thread);
}

}  // namespace bigru::bindings
