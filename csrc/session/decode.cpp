#include "session/decode.h"

#include <limits>

namespace bigru {
namespace {

// Feeds row i token(i, t) for each t below length(i), and calls use(row, i, t) on each step's results.
template <class Length, class Token, class Use>
void force(Executor& executor, std::span<Row> rows, unsigned roles, Length length, Token token, Use use) {
  const Index use_work = roles ? executor.program.vocabulary * Sampler::kWorkPerLogit : 0;
  std::vector<Row*>& live = executor.workspace->chunk;
  const auto number = [&](const Row* row) { return row - rows.data(); };
  for (Index start = 0; start < std::ssize(rows); start += kChunkRows) {
    live.clear();
    for (Index i = start; i < std::min(start + kChunkRows, std::ssize(rows)); ++i) live.push_back(&rows[i]);
    for (Index t = 0;; ++t) {
      std::erase_if(live, [&](const Row* row) { return !row->alive() || t >= length(number(row)); });
      if (live.empty()) break;
      for (Row* row : live) row->token = static_cast<float>(token(number(row), t));
      executor.step(live, roles);
      executor.pool.split(std::ssize(live), use_work, [&](int, Index begin, Index end) {
        for (Index i = begin; i < end; ++i)
          if (live[i]->alive()) use(*live[i], number(live[i]), t);
      });
      for (Row* row : live) row->advance();
    }
  }
}

// A repetition penalty depends on a logit's sign, so the logits up to a constant will not do.
Role source_of(const Settings& settings) {
  return settings.repetition_penalty == 1 ? Role::Ranking : Role::Logits;
}

// Whether the step's logits are its ranking, and not a function of it.
bool ranks_by_logits(const Section& section) {
  const auto operand = [&](Role role) -> const Operand& {
    return section.instructions[section.exposed[static_cast<int>(role)] - section.base].operands[0];
  };
  const Operand &logits = operand(Role::Logits), &ranking = operand(Role::Ranking);
  return logits.buffer == ranking.buffer && logits.offset == ranking.offset;
}

}  // namespace

void feed(Executor& executor, std::span<Row> rows, Index first, const Ragged<Index>& tokens, Index spared) {
  force(
      executor, rows, 0, [&](Index i) { return std::ssize(tokens.row(first + i)) - spared; },
      [&](Index i, Index t) { return tokens.row(first + i)[t]; }, [](const Row&, Index, Index) {});
}

void step(Executor& executor, std::span<Row> rows, const Index* tokens, float* scores) {
  const Index vocabulary = executor.program.vocabulary;
  force(
      executor, rows, bit(Role::Scores), [](Index) { return 1; }, [&](Index i, Index) { return tokens[i]; },
      [&](const Row& row, Index i, Index) {
        std::ranges::copy(executor.result(row, Role::Scores), scores + i * vocabulary);
      });
  for (Index i = 0; i < std::ssize(rows); ++i)
    if (!rows[i].alive()) std::fill_n(scores + i * vocabulary, vocabulary, 0.0f);
}

void score(Executor& executor, std::span<Row> rows, const Ragged<Index>& tokens, const Ragged<Index>& targets,
           float* logprobs) {
  const Index vocabulary = executor.program.vocabulary;
  require(tokens.rows() == std::ssize(rows) && tokens.fits(tokens.rows()) &&
              targets.offsets == tokens.offsets && targets.fits(tokens.rows()),
          "the targets do not match the tokens");
  require(std::ranges::all_of(targets.data, [&](Index id) { return id >= 0 && id < vocabulary; }),
          "a target is outside the vocabulary");
  std::fill_n(logprobs, targets.data.size(), 0.0f);
  force(
      executor, rows, bit(Role::Ranking), [&](Index i) { return std::ssize(tokens.row(i)); },
      [&](Index i, Index t) { return tokens.row(i)[t]; },
      [&](const Row& row, Index i, Index t) {
        const float* logits = executor.result(row, Role::Ranking).data();
        const Index place = targets.offsets[i] + t;
        logprobs[place] = Normaliser(executor.kernels, logits, vocabulary)(logits[targets.data[place]]);
      });
}

Decoding::Decoding(const Program& program, const Request& request, std::span<Row> rows, Index first)
    : request_(request), rows_(rows), first_(first), cursors_(rows.size()) {
  require(program.has(Phase::Step), "this plan has no decoder");
  for (Phase phase : {Phase::First, Phase::Step})
    require(!request.attention || !program.has(phase) ||
                program.section(phase).exposed[Index(Role::Attention)] >= 0,
            "this plan has no attention weights");
  for (Index i = 0; i < std::ssize(rows); ++i) {
    Cursor& cursor = cursors_[i];
    cursor.rules.reset(request, first + i);
    if (cursor.rules.exhausted()) cursor.finish = Finish::Length;
    require(cursor.rules.exhausted() || !rows[i].alive() || !request.prefix.row(first + i).empty() ||
                (!request.logits.empty() && !request.attention),
            "a row has neither a prefix nor logits to draw from");
  }
}

void Decoding::run(Executor& executor, Index steps, std::span<Output> outputs) {
  constexpr Index kReserved = 64;
  samplers_ = executor.samplers();
  for (Index start = 0; start < std::ssize(rows_) && steps > 0; start += kChunkRows) {
    live_.clear();
    for (Index i = start; i < std::min(start + kChunkRows, std::ssize(rows_)); ++i) {
      if (cursors_[i].finish != Finish::Running || !rows_[i].alive()) continue;
      cursors_[i].left = steps;
      outputs[i].tokens.reserve(std::min({steps, cursors_[i].rules.settings().max_new_tokens, kReserved}));
      live_.push_back(&rows_[i]);
    }
    begin(executor, outputs);
    const auto done = [&](const Row* row) {
      return !row->alive() || cursor(row).finish != Finish::Running || cursor(row).left == 0;
    };
    while (std::erase_if(live_, done), !live_.empty()) draw_step(executor, outputs);
  }
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    outputs[i].finish = rows_[i].alive() ? cursors_[i].finish : Finish::Fault;
    outputs[i].kept = cursors_[i].draw.kept;
  }
}

// Brings new rows to where they have one token to feed: the prefix's last, or one drawn from given logits.
void Decoding::begin(Executor& executor, std::span<Output> outputs) {
  if (live_.empty() || cursor(live_[0]).begun) return;
  const Index low = live_.front() - rows_.data(), high = live_.back() - rows_.data() + 1;
  const auto prefix = [&](Index i) { return request_.prefix.row(first_ + i); };
  force(
      executor, rows_.subspan(low, high - low), 0,
      [&](Index i) {
        return cursors_[low + i].finish == Finish::Running ? std::ssize(prefix(low + i)) - 1 : 0;
      },
      [&](Index i, Index t) { return prefix(low + i)[t]; }, [](const Row&, Index, Index) {});
  for (Row* row : live_) {
    const Index i = row - rows_.data();
    cursors_[i].begun = true;
    if (!prefix(i).empty()) {
      row->token = static_cast<float>(prefix(i).back());
      continue;
    }
    const float* logits = &request_.logits[(first_ + i) * executor.program.vocabulary];
    draw_from(executor, samplers_[0], cursors_[i], logits, logits);
    executor.pool.spend(executor.program.vocabulary * Sampler::kWorkPerLogit);
    record(executor, *row, outputs[i]);
  }
}

int Decoding::screening_planes(Executor& executor) {
  if (request_.logprobs) return 0;
  for (const Row* row : live_) {
    const Phase phase = executor.phase_of(*row);
    const Screen* screen = executor.engine.screen(phase);
    const Settings& settings = cursor(row).rules.settings();
    if (!screen || !screen->serves(settings)) return 0;
    if (source_of(settings) == Role::Logits && !ranks_by_logits(executor.program.section(phase))) return 0;
  }
  return executor.workspace->screening.next_planes();
}

void Decoding::draw_from(Executor& executor, Sampler& sampler, Cursor& cursor, const float* source,
                         const float* ranking) {
  const Index vocabulary = executor.program.vocabulary;
  cursor.draw = sampler.draw(source, vocabulary, cursor.rules);
  if (request_.logprobs)
    cursor.logprob = Normaliser(executor.kernels, ranking, vocabulary)(ranking[cursor.draw.token]);
}

void Decoding::draw_step(Executor& executor, std::span<Output> outputs) {
  const Index count = std::ssize(live_), vocabulary = executor.program.vocabulary;
  const int planes = screening_planes(executor);
  unsigned roles =
      bit(planes ? Role::Screen : Role::Ranking) | (request_.attention ? bit(Role::Attention) : 0);
  for (const Row* row : live_) roles |= planes ? 0 : bit(source_of(cursor(row).rules.settings()));
  executor.step(live_, roles);
  if (planes) executor.bound_logits(live_, planes);

  executor.pool.split(
      count, (vocabulary + 1024) * Sampler::kWorkPerLogit, [&](int slice, Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
          const Row& row = *live_[i];
          Cursor& at = cursor(&row);
          if (!row.alive()) continue;
          if (planes) {
            const Screen& screen = *executor.engine.screen(executor.phase_of(row));
            at.draw = screen.draw(samplers_[slice], executor.screened_row(row), at.rules, at.rescored);
          } else {
            draw_from(executor, samplers_[slice], at,
                      executor.result(row, source_of(at.rules.settings())).data(),
                      executor.result(row, Role::Ranking).data());
          }
        }
      });

  Index rescored = 0;
  for (Row* row : live_) {
    if (!row->alive()) continue;
    rescored += planes ? cursor(row).rescored : 0;
    record(executor, *row, outputs[row - rows_.data()]);
    row->advance();
  }
  Engine::Counters& counters = executor.engine.counters;
  (planes ? counters.screened : counters.dense).fetch_add(count, std::memory_order_relaxed);
  if (!planes) return;
  counters.rescored.fetch_add(rescored, std::memory_order_relaxed);
  executor.workspace->screening.observe(static_cast<double>(rescored) /
                                        static_cast<double>(count * vocabulary));
}

void Decoding::record(Executor& executor, Row& row, Output& output) {
  Cursor& at = cursor(&row);
  if (at.draw.cause != Cause::None) {
    row.fault = {at.draw.cause};
    return;
  }
  if (request_.attention) {
    const std::span<const float> weights = executor.result(row, Role::Attention);
    require(output.tokens.empty() || output.attention_width == std::ssize(weights),
            "the attention weights change their length between steps");
    output.attention_width = std::ssize(weights);
    output.attention.insert(output.attention.end(), weights.begin(), weights.end());
  }
  if (request_.logprobs) output.logprobs.push_back(at.logprob);
  output.tokens.push_back(at.draw.token);
  row.token = static_cast<float>(at.draw.token);
  at.finish = at.rules.ending(request_, at.draw.token);
  at.rules.record(at.draw.token);
  if (at.finish == Finish::Running && at.rules.exhausted()) at.finish = Finish::Length;
  --at.left;
}

std::vector<Output> generate(Executor& executor, Batch batch, const Request& request,
                             std::vector<RowFault>& faults) {
  const Index total = batch.rows;
  request.validate(total, executor.program.vocabulary);
  std::vector<Output> outputs(total);
  std::vector<Row>& reused = executor.workspace->rows;
  if (std::ssize(reused) < std::min(total, kChunkRows)) reused.resize(std::min(total, kChunkRows));
  for (Index first = 0; first < total; first += kChunkRows) {
    const std::span<Row> rows(reused.data(), std::min(kChunkRows, total - first));
    executor.prefill(rows, batch);
    Decoding(executor.program, request, rows, first)
        .run(executor, std::numeric_limits<Index>::max(), std::span(outputs).subspan(first, rows.size()));
    report_faults(rows, first, faults);
  }
  return outputs;
}

std::vector<Draw> sample(const Kernels& kernels, ThreadPool& pool, const float* logits, Index rows,
                         Index vocabulary, const Request& request) {
  static WorkspaceShelf& shelf =
      *new WorkspaceShelf;  // never destroyed: a daemon thread may be sampling at exit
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
    for (Index i = 0; i < count; ++i) rules[i].reset(request, first + i);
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
