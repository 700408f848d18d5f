#include "session/sequence.h"

#include <utility>

namespace bigru {

void Sequence::fork(const Sequence& other) {
  row.copy(other.row);
  history = other.history;
  output = {};
}

void Sequence::begin(const Request& request, Index number, Index vocabulary) {
  const Settings& settings = request.settings[request.settings.size() == 1 ? 0 : number];
  history.rule_needs_all = settings.no_repeat_ngram_size > 0 || request.processor;
  if (settings.max_new_tokens > 0) {
    if (history.tokens().empty() && request.bos_id >= 0)
      history.add_prompt({&request.bos_id, 1}, request.bos_id);
    history.add_prompt(request.prompt.row(number), request.bos_id);
  }
  rules.reset(request, number, vocabulary, history);
  output = {.finish = history.finish};
  if (output.finish == Finish::Running && rules.exhausted()) output.finish = Finish::Length;
  output.tokens.reserve(std::clamp<Index>(settings.max_new_tokens, 0, 64));
  require(!is_decoding() || history.unfed > 0,
          "the model has no bos_id, so each row must be fed a token first");
}

void Sequence::accept(Index token) {
  history.finish = rules.ending(history, token);
  history.add_output(token);
  rules.record(history);
  const bool is_out_of_budget = history.finish == Finish::Running && rules.exhausted();
  output.finish = is_out_of_budget ? Finish::Length : history.finish;
}

Output Sequence::take_output() {
  if (!row.alive()) output.finish = Finish::Fault;
  return std::exchange(output, {.kept = output.kept, .finish = output.finish});
}

void check_request(const Program& program, const Request& request, Index rows) {
  require(program.vocabulary > 0 && program.has(Phase::Step), "this plan has no decoder");
  for (Phase phase : {Phase::First, Phase::Step}) {
    const bool attends = !program.has(phase) || program.section(phase).exposed[Index(Role::Attention)] >= 0;
    require(attends || !request.attention, "this plan has no attention weights");
  }
  request.validate(rows, program.vocabulary);
}

void prefill(Executor& executor, std::span<Sequence* const> sequences, std::span<Batch> batches) {
  std::vector<Row>& spare = executor.workspace->spare_rows;
  std::vector<Row*> rows;
  rows.reserve(sequences.size());
  for (Sequence* sequence : sequences) {
    if (!spare.empty()) {
      sequence->row = std::move(spare.back());
      spare.pop_back();
    }
    rows.push_back(&sequence->row);
  }
  executor.prefill(rows, batches);
}

// Last first, so that a place in the batch, and with it a core, gets the same memory again.
void recycle(Workspace& workspace, std::span<Sequence> sequences) {
  constexpr Index kMostSpareRows = 2 * kChunkRows;
  std::vector<Row>& spare = workspace.spare_rows;
  for (Index i = std::min(std::ssize(sequences), kMostSpareRows - std::ssize(spare)) - 1; i >= 0; --i)
    spare.push_back(std::move(sequences[i].row));
}

}  // namespace bigru
