#include "session/rules.h"

#include "program/program.h"

namespace bigru {

void Rules::reset(const Request& request, Index row, Index vocabulary, const History& history) {
  request_ = &request;
  row_ = row;
  vocabulary_ = vocabulary;
  drawn_ = 0;
  settings_ = request.settings[request.settings.size() == 1 ? 0 : row];
  if (request.streams_count_up) settings_.stream += static_cast<std::uint64_t>(row);
  settings_.position += history.position;
  settings_.min_new_tokens += history.prompted_at;
  dense_bias_ = request.dense_bias;
  if (std::ssize(dense_bias_) > vocabulary) dense_bias_ = dense_bias_.subspan(row * vocabulary, vocabulary);

  const std::span<const Index> tokens = history.tokens();
  const bool knows_enough = !history.rule_needs_all && std::ssize(tokens) >= request.bad_words.longest();
  require(history.is_whole || knows_enough,
          "this state has not kept all of its tokens, which no_repeat_ngram_size, bad_words_ids, "
          "prefix_allowed_tokens_fn or logits_processor needs; give the setting from the first call on");
  list_entries(history);
  find_bans(history);

  text_.clear();
  text_has_begun_ = !history.is_whole;
  const Index first_output = std::ssize(tokens) - history.recent_outputs();
  for (Index i = 0; i < std::ssize(tokens) && !request.stop_texts.empty(); ++i) {
    const bool is_output = i >= first_output;
    if (is_output || tokens[i] != request.bos_id) spell(tokens[i], is_output);
  }
}

void Rules::list_entries(const History& history) {
  std::vector<Entry> listed;
  const auto add_counts = [&](std::span<const Seen> counts) {
    for (const auto& [token, in_prompt, in_output] : counts)
      if (token >= 0 && token < vocabulary_) listed.push_back({token, in_prompt, in_output});
  };
  if (settings_.penalises()) {
    add_counts(history.counts());
    add_counts(request_->seen.row(row_));
  }
  for (const Bias& bias : request_->bias.row(row_))
    listed.push_back({bias.token, 0, 0, static_cast<float>(bias.bias)});
  if (settings_.position < settings_.min_new_tokens)
    for (Index token : request_->eos) listed.push_back({token, 0, 0, 0, true});
  std::ranges::sort(listed, {}, &Entry::token);

  entries_.clear();
  listed_.reset();
  for (const Entry& entry : listed) {
    if (entries_.empty() || entries_.back().token != entry.token) entries_.push_back({entry.token});
    Entry& total = entries_.back();
    total.in_prompt += entry.in_prompt;
    total.in_output += entry.in_output;
    total.bias += entry.bias;
    total.is_eos |= entry.is_eos;
    listed_[entry.token & kListedMask] = true;
  }
}

float Rules::apply(const Entry& entry, float logit) const {
  if (entry.is_eos && settings_.position < settings_.min_new_tokens) return -INFINITY;
  logit = biased(logit, entry.bias);
  if (logit == -INFINITY) return logit;
  if (const Index times = entry.in_prompt + entry.in_output; times > 0 && settings_.repetition_penalty != 1) {
    double factor = settings_.repetition_penalty;
    if (settings_.flags & Settings::CompoundRepetition) factor = std::pow(factor, static_cast<double>(times));
    factor = std::clamp(factor, 1e-300, 1e300);  // so that no product is 0 times infinity
    logit = static_cast<float>(logit > 0 ? logit / factor : logit * factor);
  }
  if (entry.in_output > 0)
    logit -= settings_.presence_penalty + static_cast<float>(entry.in_output) * settings_.frequency_penalty;
  return logit;
}

void Rules::adjust(float* logits) const {
  const float* bias = dense_bias_.data();
  for (std::size_t i = 0, n = dense_bias_.size(); i < n; ++i) logits[i] = biased(logits[i], bias[i]);
  for (const Entry& entry : entries_) logits[entry.token] = apply(entry, logits[entry.token]);
}

float Rules::looked_up(Index token, float logit) const {
  const auto entry = std::ranges::lower_bound(entries_, token, {}, &Entry::token);
  return entry != entries_.end() && entry->token == token ? apply(*entry, logit) : logit;
}

void Rules::find_bans(const History& history) {
  banned_.clear();
  const auto ban = [&](Index token) {
    if (token >= 0 && token < vocabulary_) banned_.push_back(token);
  };
  const std::span<const Index> tokens = history.tokens();
  const Index length = std::ssize(tokens), n = settings_.no_repeat_ngram_size;
  request_->bad_words.match(length, [&](Index k) { return tokens[length - 1 - k]; }, ban);
  for (Index start = 0; n > 0 && n <= length - start; ++start)
    if (std::ranges::equal(tokens.subspan(start, n - 1), tokens.last(n - 1))) ban(tokens[start + n - 1]);
}

Finish Rules::ending(const History& history, Index token) const {
  if (std::ranges::find(request_->eos, token) != request_->eos.end()) return Finish::Eos;
  if (settings_.position < settings_.min_new_tokens) return Finish::Running;
  const std::span<const Index> output = history.tokens().last(history.recent_outputs());
  const Index length = std::ssize(output);
  const bool stops =
      request_->stops.matches(length + 1, [&](Index k) { return k ? output[length - k] : token; });
  return stops || completes_stop_text(token) ? Finish::Stop : Finish::Running;
}

// A stop text may end anywhere within the token.
bool Rules::completes_stop_text(Index token) const {
  const std::span<const std::uint8_t> bytes = request_->spellings.of(token, !text_has_begun_);
  const Index before = std::ssize(text_);
  for (Index end = 1; end <= std::ssize(bytes); ++end) {
    const auto from_end = [&](Index k) { return k < end ? bytes[end - 1 - k] : text_[before + end - 1 - k]; };
    if (request_->stop_texts.matches(before + end, from_end)) return true;
  }
  return false;
}

void Rules::spell(Index token, bool is_output) {
  if (is_output) {
    const std::span<const std::uint8_t> bytes = request_->spellings.of(token, !text_has_begun_);
    text_.insert(text_.end(), bytes.begin(), bytes.end());
    const Index excess = std::ssize(text_) - request_->stop_texts.longest();
    if (excess > 0) text_.erase(text_.begin(), text_.begin() + excess);
  }
  text_has_begun_ |= !request_->spellings.of(token, false).empty();
}

void Rules::record(const History& history) {
  const Index token = history.tokens().back();
  ++drawn_;
  ++settings_.position;
  if (settings_.penalises()) {
    auto entry = std::ranges::lower_bound(entries_, token, {}, &Entry::token);
    if (entry == entries_.end() || entry->token != token) entry = entries_.insert(entry, {token});
    ++entry->in_output;
    listed_[token & kListedMask] = true;
  }
  find_bans(history);
  if (!request_->stop_texts.empty()) spell(token, true);
}

}  // namespace bigru
