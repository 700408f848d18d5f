// Starting rows. A model that branches on its inputs has a program for each side, and a row takes the first
// whose guards it passes.
#pragma once

#include "capi/inputs.h"

namespace bigru::capi {

// Consecutive rows of a call that run the same program.
struct Part {
  const Engine* engine;
  Index first;
  Session session;

  Index rows() { return std::ssize(session.sequences()); }
};

// Takes so many rows off the batch, the first of which is number `first`. Throws if one faults.
std::vector<Part> start_rows(const Model& model, Batch& batch, Index first, Index count, Host& host);

// Independent copies of the listed rows.
std::vector<Part> fork_rows(const std::vector<Part>& parts, std::span<const Index> rows);

// Starts the batch `at_once` rows at a time, and calls work(executor, part) in the order of the rows.
template <class Work>
void for_each_part(const Model& model, Batch batch, Index at_once, Host& host, Work work) {
  for (Index first = 0; batch.rows; first += at_once) {
    for (Part& part : start_rows(model, batch, first, std::min(batch.rows, at_once), host)) {
      Executor executor(*part.engine, host);
      work(executor, part);
      recycle(*executor.workspace, part.session.sequences());
    }
  }
}

}  // namespace bigru::capi
