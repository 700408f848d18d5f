// Loads each file that `fuzz.py` sends, and calls all that the model offers. Built with the sanitizers.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <vector>

#include "bigru.h"

// ASan's own operator ends the process where memory is refused, and the library must see that instead.
void* operator new(std::size_t size) {
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }

namespace {

constexpr std::size_t kRows = 3;
constexpr std::int64_t kMostValues = 1 << 16;

int successes;
std::chrono::steady_clock::time_point deadline;

bool succeeds(bigru_status status) {
  if (status == BIGRU_INTERNAL_ERROR) {
    std::fprintf(stderr, "internal error: %s\n", bigru_last_error());
    std::abort();
  }
  successes += status == BIGRU_OK;
  return status == BIGRU_OK;
}

// A valid program may take any time.
int is_late(void*) { return std::chrono::steady_clock::now() > deadline; }

// So that ASan checks the memory.
template <class T>
void read(const T* values, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) (void)static_cast<const volatile T*>(values)[i];
}

std::int64_t count_of(const bigru_tensor& tensor) {
  double count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  return std::min(count, 1e18);
}

// Empty if they would be too large.
std::vector<bigru_tensor> inputs_for(const bigru_model_info& info) {
  static const std::vector<float> floats(kMostValues, 0.5f);
  static const std::vector<std::int64_t> ids(kMostValues, 1);
  std::vector<bigru_tensor> inputs;
  for (std::size_t i = 0; i < kRows * info.input_count; ++i) {
    bigru_tensor& tensor = inputs.emplace_back(info.inputs[i % info.input_count]);
    std::replace(tensor.shape, tensor.shape + tensor.rank, std::int64_t{-1},
                 std::int64_t(1 + 3 * (i / info.input_count)));
    if (count_of(tensor) > kMostValues) return {};
    tensor.data = tensor.dtype == BIGRU_FLOAT32 ? static_cast<const void*>(floats.data()) : ids.data();
  }
  return inputs;
}

void read_and_free(bigru_generation* generation) {
  for (std::size_t i = 0; const bigru_sequence* each = bigru_generation_get(generation, i); ++i) {
    read(each->tokens, each->length);
    read(each->attention, each->length * each->attention_width);
    if (each->logprobs) read(each->logprobs, each->length);
  }
  bigru_generation_free(generation);
}

void forward(const bigru_model* model, const bigru_tensor* inputs, const bigru_call_options& options) {
  bigru_outputs* outputs;
  if (!succeeds(bigru_forward(model, inputs, kRows, &options, &outputs))) return;
  for (std::size_t i = 0; const bigru_tensor* each = bigru_outputs_get(outputs, kRows - 1, i); ++i)
    read(static_cast<const char*>(each->data), count_of(*each) * (each->dtype == BIGRU_INT64 ? 8 : 4));
  bigru_outputs_free(outputs);
}

void decode(const bigru_model* model, const bigru_tensor* inputs, const bigru_call_options& options) {
  const std::int64_t ids[kRows] = {1, 4, 0};
  const bigru_tokens lists[kRows] = {{ids, 1}, {ids, 3}, {ids, 2}};
  const char* const stop = "a b";
  bigru_settings greedy;
  bigru_settings_init(&greedy, sizeof greedy);
  greedy.max_new_tokens = 3;
  greedy.should_cancel = is_late;
  std::vector<bigru_settings> kinds(5, greedy);
  kinds[1].top_k = kinds[1].num_samples = kinds[1].repetition_penalty = 2;
  kinds[2].attention = kinds[2].logprobs = true;
  kinds[3].num_beams = 2;
  kinds[4].stop_strings = &stop;
  kinds[4].stop_string_count = 1;
  bigru_generation* generation;
  for (const bigru_settings& settings : kinds)
    if (succeeds(bigru_generate(model, inputs, kRows, &settings, &generation))) read_and_free(generation);
  float logprobs[6];
  succeeds(bigru_score(model, inputs, kRows, lists, lists, &options, logprobs));

  bigru_state* state;
  if (!succeeds(bigru_state_new(model, inputs, kRows, &options, &state))) return;
  const std::int64_t vocabulary = bigru_model_get_info(model)->vocabulary;
  succeeds(bigru_state_feed(state, lists));
  if (vocabulary < kMostValues)
    succeeds(bigru_state_step(state, ids, std::vector<float>(kRows * vocabulary).data()));
  if (succeeds(bigru_state_generate(state, &greedy, &generation))) read_and_free(generation);
  bigru_state_free(state);
}

void stream(const bigru_model* model, const bigru_stream_info& info) {
  constexpr std::size_t kFrames = 9;
  bigru_stream *first, *second = nullptr;
  if (info.input_width > kMostValues || !succeeds(bigru_stream_open(model, &first))) return;
  const std::vector<float> input(kFrames * info.input_width, 1.0f);
  const std::size_t room = bigru_stream_frames_out(first, 2 * kFrames, true);
  bigru_feeder* feeder = nullptr;
  if (room * info.output_width + info.summary_width < kMostValues) {
    std::vector<float> output(room * info.output_width), other(output), summary(info.summary_width);
    succeeds(bigru_stream_feed(first, input.data(), kFrames, output.data(), room, nullptr));
    std::vector<char> saved(kMostValues);
    std::size_t size;
    if (bigru_stream_save(first, saved.data(), saved.size(), &size) == BIGRU_OK)
      bigru_stream_restore(first, saved.data(), size);
    bigru_stream_fork(first, &second);
    bigru_feeder_new(model, 2, &feeder);
    bigru_chunk chunks[] = {{first, input.data(), kFrames, output.data(), room, summary.data(), true, 0},
                            {second, input.data(), 2, other.data(), room, nullptr, false, 0}};
    succeeds(bigru_feeder_feed(feeder, chunks, 2));
  }
  bigru_feeder_free(feeder);
  bigru_stream_free(first);
  bigru_stream_free(second);
}

void spell(const bigru_model* model) {
  const char* text;
  std::size_t size;
  std::int64_t token = 0;
  for (; bigru_token_text(model, token, token % 2, &text, &size) == BIGRU_OK; ++token) read(text, size);
  bigru_input_token(model, "a", 1, &token);
}

void exercise(const bigru_model* model) {
  const bigru_model_info& info = *bigru_model_get_info(model);
  const std::vector<bigru_tensor> inputs = inputs_for(info);
  bigru_call_options options;
  bigru_call_options_init(&options, sizeof options);
  options.should_cancel = is_late;
  deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(300);
  spell(model);
  if (info.kind == BIGRU_STREAMER) stream(model, *info.stream);
  if (info.kind == BIGRU_FORWARD) forward(model, inputs.data(), options);
  if (info.kind == BIGRU_DECODER) decode(model, inputs.data(), options);
}

}  // namespace

// Each file follows its size. The answer is a line: refused, loaded or ran.
int main() {
  for (std::uint64_t size; std::fread(&size, sizeof size, 1, stdin);) {
    std::vector<char> file(size);
    if (size && !std::fread(file.data(), size, 1, stdin)) return 1;
    bigru_model* model = nullptr;
    successes = 0;
    if (succeeds(bigru_model_load_memory(file.data(), size, nullptr, &model))) {
      file = std::vector<char>();  // the model must not point into it
      exercise(model);
    }
    bigru_model_free(model);
    std::puts(successes == 0 ? "refused" : successes == 1 ? "loaded" : "ran");
    std::fflush(stdout);
  }
}
