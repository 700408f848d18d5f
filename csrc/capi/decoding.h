// One call of generation: its request, the caller's callbacks, and what it has found.
#pragma once

#include "capi/call.h"
#include "capi/parts.h"
#include "capi/request.h"

struct bigru_generation {
  std::vector<bigru::Output> outputs;
  std::vector<bigru_sequence> sequences;  // these point into the outputs
};

namespace bigru::capi {

class Decoding : public Call {
 public:
  Decoding(const Model& model, const bigru_settings& settings, Index rows);
  Decoding(const Decoding&) = delete;

  // Each takes the sequences that come next in the call, to their end.
  void decode(Executor& executor, Session& session);
  void search(Executor& executor, Session& session);

  bigru_generation* release() { return generation_.release(); }

 private:
  void report_tokens();
  void add(Output output, double score);

  const bigru_settings settings_;
  Request request_;
  Index first_ = 0;  // the number of the first of the present sequences
  std::span<const Sequence> present_;
  std::vector<std::size_t> reported_;  // tokens, for each of those
  std::unique_ptr<bigru_generation> generation_ = std::make_unique<bigru_generation>();
};

}  // namespace bigru::capi
