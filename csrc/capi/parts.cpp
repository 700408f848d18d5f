#include "capi/parts.h"

namespace bigru::capi {
namespace {

// A row of a part.
struct Source {
  const Part* part;
  Index row;
};

std::vector<Part> copies_of(const std::vector<Source>& sources, Index first) {
  std::vector<Part> parts;
  for (auto source = sources.begin(); source != sources.end();) {
    const Part& part = *source->part;
    std::vector<Index> rows;
    for (; source != sources.end() && source->part == &part; ++source) rows.push_back(source->row);
    parts.push_back({part.engine, first, Session(part.session, rows)});
    first += std::ssize(rows);
  }
  return parts;
}

}  // namespace

std::vector<Part> start_rows(const Model& model, Batch& batch, Index first, Index count, Host& host) {
  const Batch unstarted = batch;
  std::vector<Part> tries;
  tries.reserve(model.engines().size());  // the sources point into it
  std::vector<Source> sources(count);
  for (const Engine& engine : model.engines()) {
    Executor executor(engine, host);
    batch = unstarted;
    Part& part = tries.emplace_back(Part{&engine, first, Session(executor, batch, count)});
    for (Index i = 0; i < count; ++i) {
      if (sources[i].part) continue;
      const Row& row = part.session.sequences()[i].row;
      const bool may_fit_another = row.fault.cause == Cause::Guard || row.fault.cause == Cause::Shape;
      if (row.alive()) {
        sources[i] = {&part, i};
      } else if (!may_fit_another || &engine == &model.engines().back()) {
        throw_fault(row.fault, "row " + std::to_string(first + i));
      }
    }
    if (std::ranges::all_of(sources, &Source::part)) break;
  }
  return tries.size() == 1 ? std::move(tries) : copies_of(sources, first);
}

std::vector<Part> fork_rows(const std::vector<Part>& parts, std::span<const Index> rows) {
  std::vector<Source> sources;
  for (Index row : rows) {
    const auto after = std::ranges::upper_bound(parts, row, {}, &Part::first);
    require(after != parts.begin(), "there is no such row");
    sources.push_back({&after[-1], row - after[-1].first});
  }
  return copies_of(sources, 0);
}

}  // namespace bigru::capi
