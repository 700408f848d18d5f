#include "python/requests.h"

namespace bigru::bindings {
namespace {

std::function<void()> read_callback(const py::object& function, Held& held) {
  if (function.is_none()) return {};
  return [callee = py::handle(held.emplace_back(function))] {
    const WithGil gil;
    call_python(callee, py::tuple());
  };
}

template <class T>
std::span<const T> borrow(py::handle object, Held& held) {
  const Array<T> array = as_array<T>(object);
  held.push_back(array);
  return {array.data(), static_cast<std::size_t>(array.size())};
}

// NumPy takes microseconds to set up a cast, which is more than a few token ids need.
Array<float> as_floats(py::handle object) {
  if (!Array<Index>::check_(object)) return as_array<float>(object);
  const auto ids = py::reinterpret_borrow<Array<Index>>(object);
  Array<float> floats(ids.size());
  std::copy_n(ids.data(), ids.size(), floats.mutable_data());
  return floats;
}

template <class T>
Ragged<T> read_ragged(py::handle ragged) {
  if (ragged.is_none()) return {};
  return {read_vector<T>(BIGRU_FIELD(ragged, "data")), read_vector<Index>(BIGRU_FIELD(ragged, "offsets"))};
}

void read_callbacks(py::handle source, Request& request, Held& held) {
  if (const py::object processor = BIGRU_FIELD(source, "processor"); !processor.is_none()) {
    request.processor = [callee = py::handle(held.emplace_back(processor))](
                            Index row, std::span<const Index> tokens, std::span<float> scores) {
      const WithGil gil;
      const py::tuple arguments = py::make_tuple(row, to_array(tokens.data(), {std::ssize(tokens)}),
                                                 to_array(scores.data(), {std::ssize(scores)}));
      const Array<float> changed = as_array<float>(call_python(callee, arguments));
      require(changed.size() == std::ssize(scores), "the processor changed the number of scores");
      std::copy_n(changed.data(), changed.size(), scores.data());
    };
  }
  request.on_step = read_callback(BIGRU_FIELD(source, "on_step"), held);
  request.on_feed = read_callback(BIGRU_FIELD(source, "on_feed"), held);
}

bool is_plain_number(py::handle value) {
  return PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr());
}

// Arrays, tensors and their scalars as Python's lists and numbers.
py::object plain(py::handle value) {
  const bool converts = !is_plain_number(value) && !value.is_none() && py::hasattr(value, "tolist");
  return converts ? value.attr("tolist")() : py::reinterpret_borrow<py::object>(value);
}

bool is_listed(py::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()) || PyRange_Check(value.ptr());
}

// A value that was given for a setting, for one row or for all (-1).
struct Given {
  std::string_view name;
  Index row;
  py::object value;

  std::string must_be(const char* what, const std::string& instead) const {
    const std::string where = row < 0 ? "" : " of row " + std::to_string(row);
    return std::string(name) + where + " must be " + what + ", not " + instead;
  }
  void require_number(bool is_integer) const {
    if (PyLong_CheckExact(value.ptr()) || (!is_integer && PyFloat_CheckExact(value.ptr()))) return;
    const py::object kind = py::module_::import("numbers").attr(is_integer ? "Integral" : "Real");
    if (!PyBool_Check(value.ptr()) && py::isinstance(value, kind)) return;
    const std::string type = py::str(py::type::of(value).attr("__name__"));
    throw py::type_error(must_be(is_integer ? "an integer" : "a number", type));
  }
  [[noreturn]] void refuse(const char* range) const { throw py::value_error(must_be(range, py::str(value))); }
};

// Calls store(settings, given) on every record. A list makes one record for each row.
template <class Store>
void for_rows(std::vector<Settings>& records, Index rows, std::string_view name, const py::object& value,
              Store store) {
  if (!is_listed(value)) {
    for (Settings& settings : records) store(settings, Given{name, -1, value});
    return;
  }
  const py::tuple items(value);
  if (std::ssize(items) != rows) {
    throw py::value_error(std::string(name) + " has " + std::to_string(items.size()) + " values for " +
                          std::to_string(rows) + " rows");
  }
  records.resize(std::max<Index>(rows, 1), Settings(records[0]));
  for (Index row = 0; row < rows; ++row) store(records[row], Given{name, row, plain(items[row])});
}

void store_number(const SettingSpec& spec, Settings& settings, const Given& given) {
  if (given.value.is_none()) return;
  given.require_number(spec.is_integer);
  double number = PyFloat_AsDouble(given.value.ptr());
  if (number == -1 && PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_OverflowError)) throw py::error_already_set();
    PyErr_Clear();
    number = given.value > py::int_(0) ? INFINITY : -INFINITY;
  }
  if (!spec.set(settings, number)) given.refuse(spec.range);
}

std::uint64_t seed_from(const Given& given) {
  given.require_number(true);
  const std::uint64_t seed = PyLong_AsUnsignedLongLong(py::int_(given.value).ptr());
  if (!PyErr_Occurred()) return seed;
  PyErr_Clear();
  given.refuse("between 0 and 2**64 - 1");
}

}  // namespace

Batch read_batch(const Program& program, py::handle source, Held& held) {
  const Array<Index> symbols = as_array<Index>(BIGRU_FIELD(source, "symbols"));
  require(symbols.ndim() == 2 && symbols.shape(1) == program.input_symbols,
          "the batch has the wrong symbols");
  Batch batch{symbols.shape(0), borrow<Index>(symbols, held).data(), {}};
  for (py::handle column : BIGRU_FIELD(source, "columns")) {
    if (!PyList_Check(column.ptr())) {
      batch.columns.push_back(borrow<float>(as_floats(column), held));
      continue;
    }
    std::vector<float> joined;
    for (py::handle row : column) {
      const Array<float> values = as_floats(row);
      joined.insert(joined.end(), values.data(), values.data() + values.size());
    }
    batch.columns.push_back(borrow<float>(to_array(joined.data(), {std::ssize(joined)}), held));
  }
  return batch;
}

Ragged<Index> read_tokens(py::handle ragged) { return read_ragged<Index>(ragged); }

Request read_sampling(py::handle source, Held& held) {
  static_assert(sizeof(Settings) == 88 && sizeof(Seen) == 24 && sizeof(Bias) == 16);
  Request request;
  request.settings = read_vector<Settings>(BIGRU_FIELD(source, "settings"));
  request.streams_count_up = BIGRU_FIELD(source, "streams_count_up").cast<bool>();
  request.seen = read_ragged<Seen>(BIGRU_FIELD(source, "seen"));
  request.bias = read_ragged<Bias>(BIGRU_FIELD(source, "bias"));
  if (const py::object bias = BIGRU_FIELD(source, "dense_bias"); !bias.is_none())
    request.dense_bias = borrow<float>(bias, held);
  return request;
}

Request read_request(py::handle source, Held& held) {
  Request request = read_sampling(source, held);
  request.prompt = read_tokens(BIGRU_FIELD(source, "prompt"));
  if (const py::object bos_id = BIGRU_FIELD(source, "bos_id"); !bos_id.is_none())
    request.bos_id = bos_id.cast<Index>();
  request.pad_id = BIGRU_FIELD(source, "pad_id").cast<Index>();
  for (py::handle token : BIGRU_FIELD(source, "eos")) request.eos.push_back(token.cast<Index>());
  request.stops = suffixes_of(read_tokens(BIGRU_FIELD(source, "stops")));
  if (const py::object texts = BIGRU_FIELD(source, "stop_texts"); !texts.is_none()) {
    request.stop_texts = suffixes_of(read_tokens(texts));
    const py::object spellings = BIGRU_FIELD(source, "spellings");
    request.spellings = {borrow<std::uint8_t>(BIGRU_FIELD(spellings, "data"), held),
                         borrow<Index>(BIGRU_FIELD(spellings, "offsets"), held)};
  }
  request.bad_words = suffixes_of(read_tokens(BIGRU_FIELD(source, "bad_words")), true);
  request.logprobs = BIGRU_FIELD(source, "logprobs").cast<bool>();
  request.attention = BIGRU_FIELD(source, "attention").cast<bool>();
  if (const py::object search = BIGRU_FIELD(source, "search"); !search.is_none()) {
    request.beams = BIGRU_FIELD(search, "beams").cast<Index>();
    request.length_penalty = BIGRU_FIELD(search, "length_penalty").cast<double>();
    const py::object early = BIGRU_FIELD(search, "early_stopping");
    if (PyBool_Check(early.ptr()))
      request.early_stopping = early.cast<bool>() ? EarlyStopping::WhenFull : EarlyStopping::Heuristic;
  }
  read_callbacks(source, request, held);
  return request;
}

bool are_plain_settings(const py::dict& given) {
  for (const auto& [key, value] : given) {
    const std::string_view name = key.cast<std::string_view>();
    if (!is_plain_number(value) && !value.is_none()) return false;
    if (name != "seed" && !find_setting(name)) return false;
  }
  return true;
}

Index read_settings(Request& request, const py::dict& given, Index rows, bool always_samples,
                    py::handle draw_seed) {
  std::vector<Settings>& records = request.settings;
  records.resize(1);
  py::object seed = py::none();
  for (const auto& [key, value] : given) {
    const std::string_view name = key.cast<std::string_view>();
    if (name == "seed") {
      seed = plain(value);
      continue;
    }
    const SettingSpec* spec = find_setting(name);
    if (!spec) throw py::type_error("there is no setting '" + std::string(name) + "'");
    for_rows(records, rows, name, plain(value),
             [&](Settings& settings, const Given& each) { store_number(*spec, settings, each); });
  }

  bool samples = false;
  Index most_tokens = 0;
  for (Settings& settings : records) {
    settings.default_temperature(always_samples);
    samples |= !settings.greedy();
    most_tokens = std::max(most_tokens, settings.max_new_tokens);
  }
  if (seed.is_none() && samples) seed = call_python(draw_seed, py::tuple());
  for_rows(records, rows, "seed", seed, [&](Settings& settings, const Given& each) {
    if (!each.value.is_none()) {
      settings.seed = seed_from(each);
    } else if (samples) {
      settings.seed = call_python(draw_seed, py::tuple()).cast<std::uint64_t>();
    }
  });
  request.streams_count_up = !is_listed(seed);
  return most_tokens;
}

}  // namespace bigru::bindings
