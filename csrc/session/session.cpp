#include "session/session.h"

#include <limits>

namespace bigru {
namespace {

constexpr Index kEndless = std::numeric_limits<Index>::max();

}  // namespace

Session::Session(Executor& executor, Batch& batch, Index rows) : sequences_(rows) {
  std::vector<Sequence*> all;
  for (Sequence& sequence : sequences_) all.push_back(&sequence);
  prefill(executor, all, {&batch, 1});
}

Session::Session(const Session& other, std::span<const Index> rows) : sequences_(rows.size()) {
  for (std::size_t i = 0; i < rows.size(); ++i) {
    require(rows[i] >= 0 && rows[i] < std::ssize(other.sequences_), "there is no such row");
    sequences_[i].fork(other.sequences_[rows[i]]);
  }
}

void Session::take_faults(std::vector<RowFault>& faults, Index first) {
  for (Index i = 0; i < std::ssize(sequences_); ++i) {
    Row& row = sequences_[i].row;
    if (!row.alive() && !row.reported) faults.push_back({first + i, row.fault});
    row.reported = !row.alive();
  }
}

void Session::step(Executor& executor, std::span<const float> inputs, Role role, std::span<float> outputs) {
  if (sequences_.empty()) return;
  const std::size_t input_size = inputs.size() / sequences_.size(),
                    output_size = outputs.size() / sequences_.size();
  std::ranges::fill(outputs, 0.0f);
  std::vector<Row*> rows;
  in_chunks(sequences(), [&](std::span<Sequence> chunk) {
    const std::size_t first = chunk.data() - sequences_.data();
    rows.clear();
    for (std::size_t i = 0; i < chunk.size(); ++i) {
      Row& row = *rows.emplace_back(&chunk[i].row);
      if (!row.alive()) continue;
      require(row.input().size() == input_size, "the input does not fit the step");
      std::ranges::copy(inputs.subspan((first + i) * input_size, input_size), row.input().begin());
    }
    executor.step(rows, bit(role));
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (!rows[i]->alive()) continue;
      const std::span<const float> result = executor.result(*rows[i], role);
      require(result.size() == output_size, "the output does not fit the step");
      std::ranges::copy(result, outputs.data() + (first + i) * output_size);
      rows[i]->advance();
    }
  });
}

void Session::append(const Ragged<Index>& tokens, Index bos_id) {
  require(tokens.fits(std::ssize(sequences_)), "the tokens do not match the rows");
  for (Index i = 0; i < std::ssize(sequences_); ++i) sequences_[i].history.add_prompt(tokens.row(i), bos_id);
}

// Feeds sequence i all but its last spared(i) unfed tokens, and calls use(i) on each step's results.
template <class Spared, class Use>
void Session::force(Executor& executor, unsigned roles, Spared spared, Use use) {
  const Index use_work = roles ? executor.program.vocabulary * Sampler::kWorkPerLogit : 0;
  const auto is_done = [&](Index i) {
    return !sequences_[i].row.alive() || sequences_[i].history.unfed <= spared(i);
  };
  std::vector<Index> live;
  std::vector<Row*> rows;
  in_chunks(sequences(), [&](std::span<Sequence> chunk) {
    for (Sequence& sequence : chunk) live.push_back(&sequence - sequences_.data());
    for (std::erase_if(live, is_done); !live.empty(); std::erase_if(live, is_done)) {
      rows.clear();
      for (Index i : live) {
        sequences_[i].load_token();
        rows.push_back(&sequences_[i].row);
      }
      executor.step(rows, roles);
      executor.pool.split(std::ssize(live), use_work, [&](int, Index begin, Index end) {
        for (Index k = begin; k < end; ++k)
          if (rows[k]->alive()) use(live[k]);
      });
      for (Index i : live) sequences_[i].advance();
    }
  });
}

void Session::feed(Executor& executor, Index spared) {
  require(spared >= 0, "cannot spare fewer than no tokens");
  force(executor, 0, [&](Index) { return spared; }, [](Index) {});
}

void Session::scores(Executor& executor, std::span<float> scores) {
  feed(executor, 1);
  std::vector<float> tokens;
  for (Sequence& sequence : sequences_) {
    History& history = sequence.history;
    require(history.unfed > 0 || !sequence.row.alive(), "a row has no token to feed");
    tokens.push_back(history.unfed ? static_cast<float>(history.next_unfed()) : 0);
    history.unfed = 0;
  }
  step(executor, tokens, Role::Scores, scores);
}

void Session::score(Executor& executor, const Ragged<Index>& targets, float* logprobs) {
  const Index vocabulary = executor.program.vocabulary;
  require(targets.rows() == std::ssize(sequences_) && targets.fits(targets.rows()),
          "the targets do not match the rows");
  require(std::ranges::all_of(targets.data, [&](Index id) { return id >= 0 && id < vocabulary; }),
          "a target is outside the vocabulary");
  std::fill_n(logprobs, targets.data.size(), 0.0f);
  const auto length = [&](Index i) { return std::ssize(targets.row(i)); };
  force(executor, 0, length, [](Index) {});
  force(
      executor, bit(Role::Ranking), [](Index) { return 0; },
      [&](Index i) {
        const float* logits = executor.result(sequences_[i].row, Role::Ranking).data();
        const Index place = targets.offsets[i + 1] - sequences_[i].history.unfed;
        logprobs[place] = Normaliser(executor.kernels, logits, vocabulary)(logits[targets.data[place]]);
      });
}

void Session::begin(const Program& program, const Request& request, Index first) {
  const FloatMode mode;
  request_ = &request;
  for (Index i = 0; i < std::ssize(sequences_); ++i)
    sequences_[i].begin(request, first + i, program.vocabulary);
}

void Session::run(Executor& executor, Index steps) {
  while (request_->on_feed && steps > 0 && scheduler_.feed_prompts(executor, kPromptTokensAStep))
    executor.pool.call_out(request_->on_feed);
  for (Index step = 0; step < steps && !scheduler_.idle(); ++step) {
    scheduler_.step(executor, kEndless);
    if (request_->on_step) executor.pool.call_out(request_->on_step);
  }
}

std::vector<Output> Session::decode(Executor& executor, Index steps) {
  require(request_, "the session has not been given a request");
  std::vector<Output> outputs;
  outputs.reserve(sequences_.size());
  in_chunks(sequences(), [&](std::span<Sequence> chunk) {
    scheduler_.clear();
    scheduler_.add(chunk);
    run(executor, steps);
    for (Sequence& sequence : chunk) outputs.push_back(sequence.take_output());
  });
  return outputs;
}

std::vector<std::vector<Hypothesis>> Session::beam_search(Executor& executor) {
  require(request_, "the session has not been given a request");
  const Index total = std::ssize(sequences_), at_once = std::max<Index>(kChunkRows / request_->beams, 1);
  std::vector<std::vector<Hypothesis>> results;
  for (Index first = 0; first < total; first += at_once) {
    const std::span<Sequence> roots = sequences().subspan(first, std::min(at_once, total - first));
    std::vector<BeamSearch> searches(roots.begin(), roots.end());
    scheduler_.clear();
    for (BeamSearch& search : searches) scheduler_.add(search);
    run(executor, kEndless);
    for (std::size_t i = 0; i < roots.size(); ++i) {
      if (roots[i].row.alive()) roots[i].row.fault = searches[i].fault;
      results.push_back(std::move(searches[i].found));
    }
  }
  return results;
}

std::vector<Output> generate(Executor& executor, Batch batch, const Request& request,
                             std::vector<RowFault>& faults) {
  const Index total = batch.rows;
  check_request(executor.program, request, total);
  std::vector<Output> outputs;
  outputs.reserve(total);
  for (Index first = 0; first < total; first += kChunkRows) {
    Session session(executor, batch, std::min(kChunkRows, total - first));
    session.begin(executor.program, request, first);
    std::ranges::move(session.decode(executor, kEndless), std::back_inserter(outputs));
    session.take_faults(faults, first);
    recycle(*executor.workspace, session.sequences());
  }
  return outputs;
}

std::vector<Draw> sample(const Kernels& kernels, ThreadPool& pool, const float* logits, Index rows,
                         Index vocabulary, const Request& request) {
  // Never destroyed: a daemon thread may be sampling at exit.
  static WorkspaceShelf& shelf = *new WorkspaceShelf;
  require(vocabulary >= 1 && vocabulary < Index{1} << 31, "there must be between 1 and 2**31 - 1 logits");
  request.validate(rows, vocabulary);
  std::unique_ptr<Workspace> workspace = shelf.take();
  std::vector<Sampler>& samplers = workspace->samplers;
  const Index used = std::min<Index>(pool.threads(), rows);
  if (std::ssize(samplers) < used) samplers.resize(used);
  for (Index i = 0; i < used; ++i) samplers[i].reserve(kernels, vocabulary);

  std::vector<Draw> draws(rows);
  std::vector<Rules> rules(std::min(rows, kChunkRows));
  for (Index first = 0; first < rows; first += kChunkRows) {
    const Index count = std::min(kChunkRows, rows - first);
    for (Index i = 0; i < count; ++i) rules[i].reset(request, first + i, vocabulary, {});
    pool.split(count, (vocabulary + 256) * Sampler::kWorkPerLogit, [&](int slice, Index begin, Index end) {
      for (Index i = begin; i < end; ++i)
        draws[first + i] = samplers[slice].draw(logits + (first + i) * vocabulary, vocabulary, rules[i]);
    });
  }
  constexpr Index kLargestKept = 1 << 20;
  if (vocabulary <= kLargestKept) shelf.put(std::move(workspace));
  return draws;
}

}  // namespace bigru
