#include "session/scheduler.h"

namespace bigru {
namespace {

// A repetition penalty depends on a logit's sign, and a processor on anything, so the logits up to a constant
// will not do for them.
Role source_of(const Rules& rules) {
  const bool is_shift_invariant = rules.settings().repetition_penalty == 1 && !rules.request().processor;
  return is_shift_invariant ? Role::Ranking : Role::Logits;
}

// Whether the step's logits are its ranking, and not a function of it.
bool ranks_by_logits(const Section& section) {
  const auto operand = [&](Role role) -> const Operand& {
    return section.instructions[section.exposed[static_cast<int>(role)] - section.base].operands[0];
  };
  const Operand &logits = operand(Role::Logits), &ranking = operand(Role::Ranking);
  return logits.buffer == ranking.buffer && logits.offset == ranking.offset;
}

bool can_screen(const Executor& executor, const Sequence& sequence) {
  const Phase phase = executor.phase_of(sequence.row);
  const Screen* screen = executor.engine.screen(phase);
  const Rules& rules = sequence.rules;
  if (!screen || !screen->serves(rules.settings())) return false;
  if (rules.request().logprobs || rules.request().processor) return false;
  return source_of(rules) == Role::Ranking || ranks_by_logits(executor.program.section(phase));
}

bool is_in_prompt(const Sequence& sequence) { return sequence.is_decoding() && sequence.history.unfed > 1; }

Draw draw_processed(Executor& executor, Sampler& sampler, const Sequence& sequence) {
  const Rules& rules = sequence.rules;
  const Index vocabulary = executor.program.vocabulary;
  float* scores = sampler.copy(executor.result(sequence.row, Role::Logits).data(), vocabulary);
  rules.adjust(scores);
  rules.ban(scores);
  executor.pool.call_out([&] {
    rules.request().processor(rules.row(), sequence.history.tokens(), {scores, scores + vocabulary});
  });
  return sampler.choose(scores, vocabulary, rules.settings());
}

void record_attention(const Executor& executor, Sequence& sequence) {
  const std::span<const float> weights = executor.result(sequence.row, Role::Attention);
  Output& output = sequence.output;
  if (!output.tokens.empty() && output.attention_width != std::ssize(weights))
    sequence.row.fault = {Cause::Shape, "the attention weights change their length between steps"};
  if (!sequence.row.alive()) return;
  output.attention_width = std::ssize(weights);
  output.attention.insert(output.attention.end(), weights.begin(), weights.end());
}

}  // namespace

void Scheduler::add(std::span<Sequence> sequences) {
  if (std::ranges::any_of(sequences, &Sequence::is_decoding)) groups_.push_back(sequences);
}

void Scheduler::remove(std::span<Sequence> sequences) {
  std::erase_if(groups_, [&](std::span<Sequence> group) { return group.data() == sequences.data(); });
}

void Scheduler::add(BeamSearch& search) {
  if (!search.beams().empty()) searches_.push_back(&search);
}

void Scheduler::step(Executor& executor, Index prompt_tokens) {
  feed_prompts(executor, prompt_tokens);
  draw_tokens(executor);
  extend_beams(executor);
  std::erase_if(
      groups_, [](std::span<Sequence> group) { return std::ranges::none_of(group, &Sequence::is_decoding); });
  std::erase_if(searches_, [](BeamSearch* search) { return search->beams().empty(); });
}

void Scheduler::run_step(Executor& executor, Sequences sequences, unsigned roles) {
  rows_.clear();
  for (Sequence* sequence : sequences) {
    if (sequence->row.alive()) sequence->load_token();
    rows_.push_back(&sequence->row);
  }
  executor.step(rows_, roles);
}

bool Scheduler::feed_prompts(Executor& executor, Index most) {
  picked_.clear();
  for (std::span<Sequence> group : groups_)
    for (Sequence& sequence : group) picked_.push_back(&sequence);
  for (BeamSearch* search : searches_) picked_.push_back(&search->beams()[0]);
  for (Index fed = 0; fed < most; ++fed) {
    std::erase_if(picked_, [](const Sequence* sequence) { return !is_in_prompt(*sequence); });
    if (picked_.empty()) return fed > 0;
    in_chunks(Sequences(picked_), [&](Sequences chunk) { run_step(executor, chunk, 0); });
    for (Sequence* sequence : picked_) sequence->advance();
  }
  return most > 0;
}

// One sequence that needs all of its logits does not make the others compute theirs.
void Scheduler::draw_tokens(Executor& executor) {
  picked_.clear();
  screened_.clear();
  for (std::span<Sequence> group : groups_) {
    if (std::ranges::any_of(group, is_in_prompt)) continue;
    for (Sequence& sequence : group)
      if (sequence.is_decoding()) (can_screen(executor, sequence) ? screened_ : picked_).push_back(&sequence);
  }
  in_chunks(Sequences(screened_),
            [&](Sequences chunk) { draw(executor, chunk, executor.workspace->screening.next_planes()); });
  in_chunks(Sequences(picked_), [&](Sequences chunk) { draw(executor, chunk, 0); });
}

// With 0 planes it computes every logit.
void Scheduler::draw(Executor& executor, Sequences sequences, int planes) {
  const Index count = std::ssize(sequences), vocabulary = executor.program.vocabulary;
  unsigned roles = bit(planes ? Role::Screen : Role::Ranking);
  for (const Sequence* sequence : sequences) {
    if (!planes) roles |= bit(source_of(sequence->rules));
    if (sequence->rules.request().attention) roles |= bit(Role::Attention);
  }
  run_step(executor, sequences, roles);
  if (planes) executor.bound_logits(rows_, planes);

  const std::span<Sampler> samplers = executor.samplers();
  const auto draw_one = [&](Sampler& sampler, const Sequence& sequence, Drawn& drawn) {
    const Row& row = sequence.row;
    const Rules& rules = sequence.rules;
    if (planes) {
      const Screen& screen = *executor.engine.screen(executor.phase_of(row));
      drawn.draw = screen.draw(sampler, executor.screened_row(row), rules, drawn.rescored);
      return;
    }
    drawn.draw = rules.request().processor
                     ? draw_processed(executor, sampler, sequence)
                     : sampler.draw(executor.result(row, source_of(rules)).data(), vocabulary, rules);
    if (!rules.request().logprobs) return;
    const float* ranking = executor.result(row, Role::Ranking).data();
    drawn.logprob = Normaliser(executor.kernels, ranking, vocabulary)(ranking[drawn.draw.token]);
  };
  drawn_.assign(count, {});
  const Index work = (vocabulary + 1024) * Sampler::kWorkPerLogit;
  const auto draw_some = [&](int slice, Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Sequence& sequence = *sequences[i];
      if (sequence.row.alive() && !sequence.rules.request().processor)
        draw_one(samplers[slice], sequence, drawn_[i]);
    }
  };
  if (count == 1) {
    Workspace& workspace = *executor.workspace;
    workspace.head_start.work_during(executor.kernels, executor.pool, workspace.patch_scratch.data(),
                                     [&] { draw_some(0, 0, 1); });
    executor.pool.spend(work);
  } else {
    executor.pool.split(count, work, draw_some);
  }

  Index rescored = 0;
  for (Index i = 0; i < count; ++i) {
    Sequence& sequence = *sequences[i];
    const Request& request = sequence.rules.request();
    Drawn& drawn = drawn_[i];
    if (sequence.row.alive() && request.processor) draw_one(samplers[0], sequence, drawn);
    if (drawn.draw.cause != Cause::None) sequence.row.fault = {drawn.draw.cause};
    if (sequence.row.alive() && request.attention) record_attention(executor, sequence);
    if (!sequence.row.alive()) continue;
    rescored += drawn.rescored;
    if (request.logprobs) sequence.output.logprobs.push_back(drawn.logprob);
    sequence.output.tokens.push_back(drawn.draw.token);
    sequence.output.kept = drawn.draw.kept;
    sequence.advance();
    sequence.accept(drawn.draw.token);
  }

  Engine::Counters& counters = executor.engine.counters;
  (planes ? counters.screened : counters.dense).fetch_add(count, std::memory_order_relaxed);
  if (!planes) return;
  counters.rescored.fetch_add(rescored, std::memory_order_relaxed);
  executor.workspace->screening.observe(static_cast<double>(rescored) /
                                        static_cast<double>(count * vocabulary));
}

void Scheduler::extend_beams(Executor& executor) {
  if (searches_.empty()) return;
  const Index vocabulary = executor.program.vocabulary;
  picked_.clear();
  for (BeamSearch* search : searches_) {
    if (is_in_prompt(search->beams()[0])) continue;
    for (Beam& beam : search->beams()) {
      beam.reserve_offers(vocabulary);
      picked_.push_back(&beam);
    }
  }
  const std::span<Sampler> samplers = executor.samplers();
  in_chunks(Sequences(picked_), [&](Sequences chunk) {
    run_step(executor, chunk, bit(Role::Logits));
    const auto offer = [&](int slice, Index begin, Index end, bool with_processor) {
      for (Index i = begin; i < end; ++i) {
        Beam& beam = static_cast<Beam&>(*chunk[i]);
        if (beam.row.alive() && bool(beam.rules.request().processor) == with_processor)
          beam.make_offers(executor, samplers[slice]);
      }
    };
    const Index work = (vocabulary + 1024) * 2 * Sampler::kWorkPerLogit;
    executor.pool.split(std::ssize(chunk), work,
                        [&](int slice, Index begin, Index end) { offer(slice, begin, end, false); });
    offer(0, 0, std::ssize(chunk), true);
  });
  for (BeamSearch* search : searches_)
    if (!is_in_prompt(search->beams()[0])) search->extend();
}

}  // namespace bigru
