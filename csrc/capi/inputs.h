// A caller's tensors and tokens, checked and in the engine's form; and the engine's faults as errors.
#pragma once

#include "capi/model.h"
#include "session/session.h"

namespace bigru::capi {

class Inputs {
 public:
  // `seed` is for a model that draws random numbers.
  Inputs(const Model& model, const bigru_tensor* tensors, std::size_t rows, std::uint64_t seed);

  // It points into this.
  Batch batch() const;

 private:
  void add(const InputSpec& spec, const bigru_tensor& tensor, Index row, std::vector<float>& column);

  Index rows_, symbols_a_row_;
  std::vector<Index> symbols_;
  std::vector<std::vector<float>> columns_;
};

// Returns the id. `name` is for the message.
Index checked_token(Index id, Index vocabulary, const char* name);

// Each id must be below `vocabulary`. By default the model decides, since it may read more than it draws.
Ragged<Index> read_tokens(const bigru_tokens* lists, std::size_t count, const char* name,
                          Index vocabulary = kMaxExact);

[[noreturn]] void throw_fault(const Fault& fault, const std::string& where);
// For the first faulted sequence, if any. Sequence i belongs to row `(first + i) / sequences_a_row`.
void check_faults(Session& session, Index first, Index sequences_a_row = 1);

}  // namespace bigru::capi
