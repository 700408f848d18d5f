#include "capi/model.h"

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "capi/options.h"
#include "cpu/kernels/dispatch.h"

namespace bigru::capi {
namespace {

constexpr bigru_load_options kLoadDefaults = {sizeof(bigru_load_options), nullptr, nullptr, 1};

// `status` says whose fault an unknown name is.
Format format_named(const std::string& name, bigru_status status) {
  if (name == "float32") return Format::Float32;
  if (name == "bfloat16") return Format::Bfloat16;
  if (name == "bfloat16_dot") return Format::Bfloat16Dot;
  if (name == "int8") return Format::Int8;
  throw Error(status, "a CPU does not run the precision " + name +
                          "; set options.precision to float32, bfloat16, bfloat16_dot or int8");
}

const Kernels& kernels_for(const char* name) { return name ? kernels_named(name) : *supported_kernels()[0]; }

int checked_threads(std::int64_t threads) {
  if (threads < 1) refuse("options.threads must be 1 or more, not " + std::to_string(threads));
  return static_cast<int>(std::min<std::int64_t>(threads, kMaxThreads));
}

std::string read_file(const std::string& path) {
  const auto failure = [&](std::error_code cause) {
    return Error(BIGRU_IO_ERROR, "cannot read " + path + ": " + cause.message());
  };
  std::error_code cause;
  const std::uintmax_t size = std::filesystem::file_size(path, cause);
  if (cause) throw failure(cause);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) throw failure({errno, std::generic_category()});
  std::string contents(size, '\0');
  contents.resize(std::fread(contents.data(), 1, size, file.get()));
  if (std::ferror(file.get())) throw failure({errno, std::generic_category()});
  return contents;
}

bigru_model* new_model(ModelFile file, const bigru_load_options* options) {
  const bigru_load_options chosen = read_options(options, kLoadDefaults, "bigru_load_options");
  return new bigru_model{std::make_shared<const Model>(std::move(file), chosen)};
}

const char* kind_in_words(int32_t kind) {
  return kind == BIGRU_DECODER ? "a decoder" : kind == BIGRU_FORWARD ? "a forward pass" : "a streamer";
}

}  // namespace

Model::Model(ModelFile file, const bigru_load_options& options) : file_(std::move(file)) {
  if (options.precision) file_.precision = options.precision;
  const Format format =
      format_named(file_.precision, options.precision ? BIGRU_INVALID_ARGUMENT : BIGRU_UNSUPPORTED);
  for (auto& [program, constants] : file_.programs) {
    const Engine& engine = engines_.emplace_back(std::move(program), kernels_for(options.instruction_set),
                                                 checked_threads(options.threads), format);
    for (Index i = 0; i < std::ssize(constants); ++i)
      if (engine.weights().replaces(i)) constants[i] = std::vector<float>();
  }
  describe();
  if (file_.stream) prepare_streams(*file_.stream);
}

void Model::prepare_streams(const StreamSpec& spec) try {
  Host host;
  streams_.emplace(engines_[0], spec.timing, host);
  stream_info_ = {.input_width = static_cast<size_t>(spec.timing.input_width),
                  .output_width = static_cast<size_t>(spec.timing.output_width),
                  .summary_width = static_cast<size_t>(streams_->summary_width()),
                  .delay = static_cast<size_t>(spec.delay),
                  .inputs = spec.inputs.data(),
                  .outputs = spec.outputs.data()};
  // Callers index their buffers by these.
  const auto check = [&](const bigru_field& field, size_t frame_width) {
    const size_t room = field.in_summary ? stream_info_.summary_width : frame_width;
    require(field.offset <= room && field.width <= room - field.offset, "a field lies outside its frame");
  };
  for (const bigru_field& field : spec.inputs)
    check({field.offset, field.width, false}, stream_info_.input_width);
  for (const bigru_field& field : spec.outputs) check(field, stream_info_.output_width);
  require(spec.delay >= 0, "the delay is negative");
  info_.kind = BIGRU_STREAMER;
  info_.stream = &stream_info_;
} catch (const std::invalid_argument& error) {
  throw Error(BIGRU_BAD_FILE, std::string("the model is malformed: ") + error.what());
}

void Model::describe() {
  for (const InputSpec& input : file_.inputs) {
    input_names_.push_back(input.name.c_str());
    bigru_tensor tensor{nullptr, dtype_for(input.dtype), static_cast<int32_t>(input.shape.size()), {}};
    std::ranges::transform(input.shape, tensor.shape, [](Index size) { return std::max<Index>(size, -1); });
    input_shapes_.push_back(tensor);
  }
  for (const OutputSpec& output : file_.outputs) output_names_.push_back(output.name.c_str());
  info_.vocabulary = file_.vocabulary;
  info_.kind = file_.vocabulary ? BIGRU_DECODER : BIGRU_FORWARD;
  info_.precision = file_.precision.c_str();
  info_.instruction_set = engines_[0].kernels().name;
  info_.input_count = input_names_.size();
  info_.input_names = input_names_.data();
  info_.inputs = input_shapes_.data();
  info_.output_count = output_names_.size();
  info_.output_names = output_names_.data();
  info_.bos_id = file_.bos_id;
  info_.eos_ids = {file_.eos_ids.data(), file_.eos_ids.size()};
}

Spellings Model::spellings() const {
  require(!file_.spellings.offsets.empty(), "the model has no text: pass a tokenizer to save() in Python");
  return {file_.spellings.bytes, file_.spellings.offsets};
}

Spellings Model::source_spellings() const {
  const SpellingTable& table = file_.source_spellings;
  return table.offsets.empty() ? spellings() : Spellings{table.bytes, table.offsets};
}

int32_t dtype_for(const std::string& name) {
  return name == "bool" || name.find("int") != name.npos ? BIGRU_INT64 : BIGRU_FLOAT32;
}

const std::shared_ptr<const Model>& model_of(const bigru_model* handle, int32_t kind) {
  const int32_t found = given(handle, "model").model->info().kind;
  if (found != kind)
    refuse(std::string("this call needs ") + kind_in_words(kind) + ", but the model is " +
           kind_in_words(found));
  return handle->model;
}

}  // namespace bigru::capi

using namespace bigru;
using namespace bigru::capi;

void bigru_load_options_init(bigru_load_options* options, size_t size) {
  init_options(options, size, kLoadDefaults);
}

bigru_status bigru_model_load(const char* path, const bigru_load_options* options, bigru_model** model) {
  return guarded([&] {
    bigru_model*& result = given(model, "model");
    const std::string name = &given(path, "path");
    // A statement of its own, so that the file's bytes are freed before the weights are packed.
    ModelFile file = read_model_file(read_file(name), name);
    result = new_model(std::move(file), options);
  });
}

bigru_status bigru_model_load_memory(const void* data, size_t size, const bigru_load_options* options,
                                     bigru_model** model) {
  return guarded([&] {
    bigru_model*& result = given(model, "model");
    const std::span bytes = given(static_cast<const char*>(data), size, "data");
    result = new_model(read_model_file({bytes.data(), size}, "the model"), options);
  });
}

void bigru_model_free(bigru_model* model) { delete model; }

const bigru_model_info* bigru_model_get_info(const bigru_model* model) {
  return model ? &model->model->info() : nullptr;
}

bigru_status bigru_token_text(const bigru_model* model, int64_t token, int opens_text, const char** text,
                              size_t* size) {
  return guarded([&] {
    const Spellings spellings = given(model, "model").model->spellings();
    require(text && size, "text or size is NULL");
    if (token < 0 || token >= std::ssize(spellings.offsets) / 2)
      refuse("token " + std::to_string(token) + " is outside the vocabulary");
    const std::span<const std::uint8_t> bytes = spellings.of(token, opens_text);
    *text = bytes.empty() ? "" : reinterpret_cast<const char*>(bytes.data());
    *size = bytes.size();
  });
}

bigru_status bigru_input_token(const bigru_model* model, const char* text, size_t size, int64_t* token) {
  return guarded([&] {
    const Spellings spellings = given(model, "model").model->source_spellings();
    int64_t& result = given(token, "token");
    require(text && size, "the text is empty");
    const std::span wanted(reinterpret_cast<const std::uint8_t*>(text), size);
    // How a token reads within a text comes first: at the start, "a" and " a" may both read "a".
    for (bool opens_text : {false, true}) {
      for (Index id = 0; id < std::ssize(spellings.offsets) / 2; ++id) {
        if (!std::ranges::equal(spellings.of(id, opens_text), wanted)) continue;
        result = id;
        return;
      }
    }
    refuse("no token is spelt '" + std::string(text, size) + "'");
  });
}
