#include "capi/decoding.h"

#include <cmath>
#include <limits>

namespace bigru::capi {
namespace {

static_assert(int(Finish::Eos) == BIGRU_FINISH_EOS && int(Finish::Stop) == BIGRU_FINISH_STOP &&
              int(Finish::Length) == BIGRU_FINISH_LENGTH);
static_assert(int(EarlyStopping::Heuristic) == BIGRU_EARLY_HEURISTIC &&
              int(EarlyStopping::WhenFull) == BIGRU_EARLY_WHEN_FULL);

}  // namespace

Decoding::Decoding(const Model& model, const bigru_settings& settings, Index rows)
    : Call(settings.seed, settings.user_data, settings.should_cancel),
      settings_(settings),
      request_(make_request(model, settings, rows)) {
  if (settings.on_token || settings.should_cancel) {
    request_.on_step = [this] {
      report_tokens();
      check_interrupt();
    };
  }
  if (settings.process_logits) {
    request_.processor = [this](Index sequence, std::span<const Index> tokens, std::span<float> logits) {
      const bigru_tokens so_far{tokens.data(), tokens.size()};
      cancel_if(settings_.process_logits(settings_.user_data, sequence, &so_far, logits.data()));
    };
  }
}

void Decoding::report_tokens() {
  for (std::size_t i = 0; i < present_.size() && settings_.on_token; ++i) {
    const std::vector<Index>& tokens = present_[i].output.tokens;
    while (reported_[i] < tokens.size())
      cancel_if(settings_.on_token(settings_.user_data, first_ + i, tokens[reported_[i]++]));
  }
}

void Decoding::add(Output output, double score) {
  const Output& kept = generation_->outputs.emplace_back(std::move(output));
  generation_->sequences.push_back({kept.tokens.data(), kept.tokens.size(), static_cast<int32_t>(kept.finish),
                                    static_cast<float>(score),
                                    request_.logprobs ? kept.logprobs.data() : nullptr, kept.attention.data(),
                                    static_cast<size_t>(kept.attention_width)});
}

void Decoding::decode(Executor& executor, Session& session) {
  present_ = session.sequences();
  reported_.assign(present_.size(), 0);
  session.begin(executor.program, request_, first_);
  std::vector<Output> outputs = session.decode(executor, std::numeric_limits<Index>::max());
  check_faults(session, first_, settings_.num_samples);
  for (Output& output : outputs) add(std::move(output), 0);
  first_ += std::ssize(present_);
}

void Decoding::search(Executor& executor, Session& session) {
  session.begin(executor.program, request_, first_);
  std::vector<std::vector<Hypothesis>> rows = session.beam_search(executor);
  check_faults(session, first_);
  for (std::vector<Hypothesis>& found : rows) {
    found.resize(settings_.n_best, {{}, {}, -INFINITY, Finish::Length});
    for (auto& [tokens, logprobs, score, finish] : found)
      add({.tokens = std::move(tokens), .logprobs = std::move(logprobs), .finish = finish}, score);
  }
  first_ += std::ssize(rows);
}

}  // namespace bigru::capi
