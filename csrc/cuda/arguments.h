// What each kernel is given. bigru_rt/_backends/cuda/arguments.py mirrors these layouts field for field.
// Every pointer is device memory that the caller owns, and no output overlaps an input.
#pragma once

#include <cstdint>

namespace bigru::cuda {

using Index = std::int64_t;

enum WeightType : Index { kFloat32, kFloat16, kBfloat16 };
enum Activation : Index { kNone, kRelu, kTanh, kSigmoid };

// float32 [lines, columns]. Strides count elements, and are 0 where it broadcasts.
struct Matrix {
  const float* data;
  Index line_stride, column_stride;
};

// Contiguous [outputs, columns].
struct Weights {
  const void* data;
  Index type, columns;
};

struct LinearArguments {
  Matrix x, addend;
  Weights weights;
  float* output;  // [lines, outputs]
  Index lines, outputs, activation;
};

// A layer of cells with g gates, over `length` times in 1 or 2 directions; a decoder step has one of each.
// A state is each direction's hidden vector, and in an LSTM then each direction's memory.
struct RecurrentArguments {
  Matrix gates;           // [lines * length, directions * g * width]: the input's side
  Matrix state;           // [lines, a state]: the first one, whose hidden vectors are as wide as `weights`
  Weights weights;        // [directions * g * width, width]; a projected LSTM's step has other columns
  const float* bias;      // [directions * g * width]
  Matrix x;               // null, or [lines, columns], for one time and one direction
  Weights input_weights;  // [g * width, columns], of the same type as `weights`
  const Index* lengths;   // null, or [lines]; the output past a line's length is left unwritten
  float* output;          // [lines, length, a state]
  Index lines, length, directions, width;
};

struct GatesArguments {
  Matrix given, own;  // [lines, g * width]: the input's and the state's side
  Matrix carried;     // [lines, width]: a GRU's hidden vector, or an LSTM's memory
  float* output;      // [lines, a state]
  Index lines, width, is_lstm;
};

// Settings, Legacy, Finish and Cause are those of bigru_rt/_backends/interface.py.
struct Settings {
  std::uint64_t seed, stream;
  Index position, max_new_tokens, min_new_tokens, top_k, no_repeat_ngram_size;
  double top_p;
  float min_p, temperature, repetition_penalty, presence_penalty, frequency_penalty;
  std::uint32_t flags;
};

enum Legacy : std::uint32_t { kCompoundRepetition = 1, kTopKKeepsTies = 2, kTopPMustExceed = 4 };
enum Finish : Index { kRunning, kEos, kStop, kLength, kFault };
enum Cause : Index { kNotedByStep = 0, kNan = 4, kAllBanned = 5 };

constexpr Index kWindow = 32;  // the host reads the records at least once in this many draws

// One row's decoding. The sampler advances it, and skips it once it has finished.
struct Record {
  Settings settings;
  Index token;  // the last one drawn, which the next step reads
  Index drawn, finish, kept, cause;
  float fault_code, fault_index;  // written by the step
  std::int32_t tokens[kWindow];   // draw i is at i % kWindow
  float logprobs[kWindow];
};
static_assert(sizeof(Settings) == 88 && sizeof(Record) == 392);

struct alignas(8) Counts {
  std::int32_t in_prompt, in_output;
};

struct SamplerArguments {
  Record* records;     // [rows]
  float* scratch;      // [rows, vocab]
  Matrix bias;         // null, or [rows, vocab]
  Counts* counts;      // null, or [rows, vocab]
  const Index* eos;    // [eos_count], padded with -1
  const Index* stops;  // [stop_count, stop_length], padded in front with -1
  Index* recent;       // [rows, stop_length]: the last output tokens, padded in front with -1
  Index rows, vocab, eos_count, stop_count, stop_length, wants_logprobs;
};

struct DrawArguments {
  Matrix logits;  // [rows, vocab]
  SamplerArguments sampler;
};

}  // namespace bigru::cuda
