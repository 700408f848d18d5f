// Frame streams. `bigru_rt/_backends/native/streams.py` is the only caller.
#include "session/stream.h"

#include <pybind11/stl.h>

#include "python/model.h"

namespace bigru::bindings {
namespace {

constexpr char kBusy[] = "the stream is being fed by another thread";

StreamTiming read_timing(py::handle timing) {
  const auto number = [&](const char* name) { return timing.attr(name).cast<Index>(); };
  const auto numbers = [&](const char* name) { return timing.attr(name).cast<std::vector<Index>>(); };
  return {number("input_width"),    number("output_width"), number("hop"),        number("lead"),
          number("rate"),           number("lag"),          number("first_step"), number("steady_step"),
          numbers("final_lengths"), numbers("final_steps")};
}

// An uninitialised float32 array. pybind11's constructors take several times as long.
py::array new_array(std::span<const Index> leading, std::span<const Index> rest) {
  static PyObject* const float32 = py::dtype::of<float>().release().ptr();
  Py_intptr_t shape[kMaxRank + 2];
  std::ranges::copy(rest, std::ranges::copy(leading, shape).out);
  const auto& numpy = py::detail::npy_api::get();
  PyObject* array =
      numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, Py_NewRef(float32), int(leading.size() + rest.size()),
                                  shape, nullptr, nullptr, 0, nullptr);
  if (!array) throw py::error_already_set();
  return py::reinterpret_steal<py::array>(array);
}

float* floats_of(const py::array& array) { return static_cast<float*>(const_cast<void*>(array.data())); }

struct Streamer;

struct PythonStream : Stream {
  PythonStream(std::shared_ptr<Streamer> owner, const StreamModel& model)
      : Stream(model), owner(std::move(owner)) {}
  PythonStream(const PythonStream& other) : Stream(other), owner(other.owner) {}

  PythonStream& idle() {
    require(!is_busy, kBusy);
    return *this;
  }

  std::shared_ptr<Streamer> owner;
  bool is_busy = false;  // guarded by the GIL
};

// What one call needs. Calls borrow them under the GIL, so that a warm one allocates only its result.
struct Call {
  Call(const StreamModel& model, Host& host) : feeder(model, model.engine().threads(), 1, host) {}

  StreamFeeder feeder;
  std::vector<Chunk> chunks;
  std::vector<py::object> held;  // the streams, which another thread could drop from the caller's list
};

struct Streamer {
  static constexpr std::size_t kMostSpareCalls = 16;
  // Work is counted in the bytes that the time would stream from the cache.
  static constexpr Index kInstructionBytes = 4096, kLongBytes = 32 << 20, kFewestLongSteps = 16;

  Streamer(std::shared_ptr<Model> source, py::handle timing, std::vector<Index> input_frame,
           std::vector<Index> output_frame)
      : source(std::move(source)),
        input_frame(std::move(input_frame)),
        output_frame(std::move(output_frame)) {
    StreamTiming known = read_timing(timing);
    require(this->output_frame.size() <= kMaxRank &&
                Constant{nullptr, this->input_frame}.size() == known.input_width &&
                Constant{nullptr, this->output_frame}.size() == known.output_width,
            "the frames do not fit the timing");
    PythonHost host(this->source->functions);
    model.emplace(*this->source->engine, std::move(known), host);
    spare_calls.reserve(kMostSpareCalls);
    const Engine& engine = model->engine();
    step_bytes = engine.cost().step_bytes + 4 * model->saved_floats() +
                 kInstructionBytes * std::ssize(engine.program().section(Phase::Step).instructions);
    long_chunk = model->timing().hop * std::max(kLongBytes / step_bytes, kFewestLongSteps);
  }

  // Whether it is a contiguous float32 array of a few frames, with so many axes before theirs.
  bool takes(py::handle object, int leading) const {
    if (!Py_IS_TYPE(object.ptr(), py::detail::npy_api::get().PyArray_Type_) || !Array<float>::check_(object))
      return false;
    const auto array = py::reinterpret_borrow<py::array>(object);
    return array.ndim() == leading + std::ssize(input_frame) && array.shape()[leading - 1] < long_chunk &&
           array.flags() & py::detail::npy_api::NPY_ARRAY_ALIGNED_ &&
           std::equal(input_frame.begin(), input_frame.end(), array.shape() + leading);
  }

  std::shared_ptr<Model> source;
  std::vector<Index> input_frame, output_frame;  // their shapes
  std::optional<StreamModel> model;
  Index step_bytes;
  Index long_chunk;  // from so many frames on, one forward pass may be quicker than the steps
  std::vector<std::unique_ptr<Call>> spare_calls;
};

// One call, for which its streams are busy.
class Feeding {
 public:
  explicit Feeding(Streamer& streamer) : streamer_(streamer) {
    if (streamer.spare_calls.empty()) {
      PythonHost host(streamer.source->functions);
      call_ = std::make_unique<Call>(*streamer.model, host);
    } else {
      call_ = std::move(streamer.spare_calls.back());
      streamer.spare_calls.pop_back();
    }
  }

  ~Feeding() {
    for (const Chunk& chunk : call_->chunks) static_cast<PythonStream*>(chunk.stream)->is_busy = false;
    call_->chunks.clear();
    call_->held.clear();
    if (streamer_.spare_calls.size() < Streamer::kMostSpareCalls)
      streamer_.spare_calls.push_back(std::move(call_));
  }

  // Null unless it is an idle stream of this streamer. The caller sets the chunk's output.
  Chunk* add(py::handle state, const float* input, Index frames, bool ends) {
    static const py::detail::type_info* const type = py::detail::get_type_info(typeid(PythonStream));
    py::detail::type_caster_generic caster(type);
    auto* stream = caster.load(state, false) ? static_cast<PythonStream*>(caster.value) : nullptr;
    if (!stream || stream->owner.get() != &streamer_ || stream->is_busy) return nullptr;
    call_->held.push_back(py::reinterpret_borrow<py::object>(state));
    Chunk& chunk = call_->chunks.emplace_back(Chunk{stream, input, frames, nullptr, nullptr, ends});
    stream->is_busy = true;
    return &chunk;
  }

  std::span<Chunk> chunks() { return call_->chunks; }

  std::optional<RowFault> run() {
    // Giving up the GIL for a few microseconds can cost milliseconds where other threads want it.
    constexpr Index kBriefBytes = 1 << 20;
    Index frames = 0;
    for (const Chunk& chunk : chunks()) frames += chunk.ends ? kBriefBytes : chunk.frames;
    if (frames <= kBriefBytes / streamer_.step_bytes && streamer_.source->functions.empty()) {
      Host brief;
      return call_->feeder.feed(chunks(), brief);
    }
    PythonHost host(streamer_.source->functions);
    return call_->feeder.feed(chunks(), host);
  }

 private:
  Streamer& streamer_;
  std::unique_ptr<Call> call_;
};

// The next two give None, and change nothing, for whatever is unusual. `feed` then deals with it.
py::object feed_one(Streamer& streamer, py::handle state, py::handle given) {
  if (!streamer.takes(given, 1)) return py::none();
  const auto frames = py::reinterpret_borrow<py::array>(given);
  Feeding feeding(streamer);
  Chunk* chunk = feeding.add(state, floats_of(frames), frames.shape()[0], false);
  if (!chunk) return py::none();
  py::array result = new_array({{chunk->stream->frames_out(chunk->frames, false)}}, streamer.output_frame);
  chunk->output = floats_of(result);
  return feeding.run() ? py::object(py::none()) : std::move(result);
}

// `streams` is a list of objects that hold a stream as `_state`.
py::object feed_stacked(Streamer& streamer, py::handle streams, py::handle given) {
  if (!PyList_CheckExact(streams.ptr()) || !streamer.takes(given, 2)) return py::none();
  const auto stacked = py::reinterpret_borrow<py::array>(given);
  const Index count = stacked.shape()[0], frames = stacked.shape()[1];
  const StreamTiming& timing = streamer.model->timing();
  Feeding feeding(streamer);
  Index length = 0;
  for (Index i = 0; i < count; ++i) {
    static PyObject* const name = PyUnicode_InternFromString("_state");
    if (PyList_GET_SIZE(streams.ptr()) != count) return py::none();
    const py::object state = py::getattr(PyList_GET_ITEM(streams.ptr(), i), name, py::none());
    const Chunk* chunk =
        feeding.add(state, floats_of(stacked) + i * frames * timing.input_width, frames, false);
    if (!chunk || (i && chunk->stream->frames_out(frames, false) != length)) return py::none();
    length = chunk->stream->frames_out(frames, false);
  }
  if (!count) return py::none();
  py::array result = new_array({{count, length}}, streamer.output_frame);
  for (Index i = 0; i < count; ++i)
    feeding.chunks()[i].output = floats_of(result) + i * length * timing.output_width;
  return feeding.run() ? py::object(py::none()) : std::move(result);
}

// Takes and gives the streams' frames end to end, with each one's number of them. Then summaries and faults.
py::tuple feed(Streamer& streamer, const std::vector<py::object>& states, const Array<float>& frames,
               std::vector<Index> lengths, bool ends) {
  const StreamModel& model = *streamer.model;
  const StreamTiming& timing = model.timing();
  require(states.size() == lengths.size() && frames.ndim() == 2 && frames.shape(1) == timing.input_width,
          "the frames do not fit the streams");
  Feeding feeding(streamer);
  Index taken = 0, given = 0;
  for (Index i = 0; i < std::ssize(states); ++i) {
    require(at_most(lengths[i], frames.shape(0) - taken), "the frames do not fit the streams");
    const Chunk* chunk = feeding.add(states[i], frames.data() + taken * timing.input_width, lengths[i], ends);
    require(chunk, kBusy);
    taken += lengths[i];
    lengths[i] = chunk->stream->frames_out(chunk->frames, ends);
    given += lengths[i];
  }
  const py::array outputs = new_array({{given, timing.output_width}}, {});
  const py::array summaries = new_array({{std::ssize(states), model.summary_width()}}, {});
  float* output = floats_of(outputs);
  for (Index i = 0; i < std::ssize(states); output += lengths[i++] * timing.output_width) {
    feeding.chunks()[i].output = output;
    feeding.chunks()[i].summary = floats_of(summaries) + i * model.summary_width();
  }
  std::vector<RowFault> faults;
  if (const auto fault = feeding.run()) faults.push_back(*fault);
  return py::make_tuple(outputs, lengths, summaries, write_faults(faults));
}

}  // namespace

void bind_streams(py::module_& module) {
  py::class_<PythonStream>(module, "Stream")
      .def_property_readonly("fed", [](const PythonStream& stream) { return stream.fed(); })
      .def("fork", [](PythonStream& stream) { return std::make_unique<PythonStream>(stream.idle()); })
      .def("reset", [](PythonStream& stream) { stream.idle().reset(); })
      .def("save",
           [](PythonStream& stream) {
             Array<float> floats(stream.model().saved_floats());
             stream.idle().save({floats.mutable_data(), static_cast<std::size_t>(floats.size())});
             return py::make_tuple(stream.fed(), floats);
           })
      .def("restore", [](PythonStream& stream, Index fed, const Array<float>& floats) {
        stream.idle().restore(fed, {floats.data(), static_cast<std::size_t>(floats.size())});
      });

  py::class_<Streamer, std::shared_ptr<Streamer>>(module, "Streamer")
      .def(py::init<std::shared_ptr<Model>, py::handle, std::vector<Index>, std::vector<Index>>())
      .def("open",
           [](const std::shared_ptr<Streamer>& streamer) {
             return std::make_unique<PythonStream>(streamer, *streamer->model);
           })
      .def_readonly("long_chunk", &Streamer::long_chunk)
      .def("feed", feed)
      .def("feed_one", feed_one)
      .def("feed_stacked", feed_stacked);
}

}  // namespace bigru::bindings
