// Beam search, by the rules of `Rows.beam_search` in `bigru_rt/_backends/interface.py`.
#pragma once

#include "cpu/executor.h"

namespace bigru {

struct Hypothesis {
  std::vector<Index> tokens;
  std::vector<float> logprobs;
  double score = 0;
  Finish finish = Finish::Length;
};

// Each row's hypotheses, best first. The rows are left as they were.
std::vector<std::vector<Hypothesis>> beam_search(Executor& executor, std::span<const Row> rows,
                                                 const Request& request, Index width, double length_penalty,
                                                 std::vector<RowFault>& faults);

}  // namespace bigru
