// What `bigru_rt/_files/program_file.py` puts in a model file.
#pragma once

#include <string_view>

#include "bigru.h"
#include "session/stream.h"

namespace bigru::capi {

struct InputSpec {
  std::string name, dtype;   // as PyTorch calls it
  std::vector<Index> shape;  // of one row; symbol k is -1 - k
};

struct OutputSpec {
  std::string name, dtype;
  Index index;       // among the program's outputs
  Index batch_axis;  // -1 if the program's output has none
};

// Laid out as `Spellings`. Both are empty without a tokenizer.
struct SpellingTable {
  std::vector<std::uint8_t> bytes;
  std::vector<Index> offsets;
};

struct StreamSpec {
  StreamTiming timing;
  Index delay;
  std::string fingerprint;  // by which a saved stream knows its model
  std::vector<bigru_field> inputs, outputs;
};

struct StoredProgram {
  Program program;                            // it is valid
  std::vector<std::vector<float>> constants;  // that the program points into
};

struct ModelFile {
  std::vector<StoredProgram> programs;  // one or more, with the same inputs and outputs
  std::string precision;
  std::vector<InputSpec> inputs;
  std::vector<OutputSpec> outputs;
  bool draws_noise = false;  // then the programs take a key after the inputs
  Index vocabulary = 0, bos_id = -1;
  std::vector<Index> eos_ids;
  std::optional<StreamSpec> stream;
  SpellingTable spellings, source_spellings;
};

// Keeps nothing of `file`. Throws an Error that begins with `name`.
ModelFile read_model_file(std::string_view file, const std::string& name);

}  // namespace bigru::capi
