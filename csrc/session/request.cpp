#include "session/request.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "program/program.h"

namespace bigru {

bool Settings::greedy() const { return std::bit_cast<std::uint32_t>(temperature) << 1 == 0; }

void Request::validate(Index rows, Index vocabulary) const {
  require(settings.size() == 1 || std::ssize(settings) == rows, "the settings do not match the rows");
  require(
      seen.fits(rows) && bias.fits(rows) && prefix.fits(rows) && tail.fits(rows) && stops.fits(stops.rows()),
      "a ragged argument does not match the rows");
  require(logits.empty() || std::ssize(logits) == rows * vocabulary, "the logits do not match the rows");
  const auto known = [&](Index token) { return token >= 0 && token < vocabulary; };
  require(std::ranges::all_of(seen.data, known, &Seen::token) &&
              std::ranges::all_of(bias.data, known, &Bias::token) && std::ranges::all_of(eos, known),
          "a token id is outside the vocabulary");
}

void Rules::reset(const Request& request, Index row) {
  settings_ = request.settings[request.settings.size() == 1 ? 0 : row];
  if (request.streams_count_up) settings_.stream += static_cast<std::uint64_t>(row);
  penalised_ = settings_.repetition_penalty != 1 || settings_.presence_penalty != 0 ||
               settings_.frequency_penalty != 0;
  drawn_ = 0;

  entries_.clear();
  if (penalised_)
    for (const Seen& seen : request.seen.row(row))
      entries_.push_back({seen.token, seen.in_prompt, seen.in_output});
  for (const Bias& bias : request.bias.row(row))
    entries_.push_back({bias.token, 0, 0, static_cast<float>(bias.bias)});
  if (settings_.position < settings_.min_new_tokens)
    for (Index token : request.eos) entries_.push_back({token, 0, 0, 0, true});
  std::ranges::sort(entries_, {}, &Entry::token);
  std::size_t distinct = 0;
  for (const Entry& entry : entries_) {
    if (distinct == 0 || entries_[distinct - 1].token != entry.token) {
      entries_[distinct++] = entry;
      continue;
    }
    Entry& merged = entries_[distinct - 1];
    merged = {entry.token, merged.in_prompt + entry.in_prompt, merged.in_output + entry.in_output,
              merged.bias + entry.bias, merged.is_eos || entry.is_eos};
  }
  entries_.resize(distinct);
  listed_.reset();
  for (const Entry& entry : entries_) listed_[entry.token & kListedMask] = true;

  tail_limit_ = 0;
  for (Index i = 0; i < request.stops.rows(); ++i)
    tail_limit_ = std::max(tail_limit_, request.stops.row(i).size());
  const std::span<const Index> before = request.tail.row(row);
  tail_.assign(before.end() - std::min(before.size(), tail_limit_), before.end());
}

float Rules::apply(const Entry& entry, float logit) const {
  if (entry.bias == -INFINITY || (entry.is_eos && settings_.position < settings_.min_new_tokens))
    return -INFINITY;
  logit += entry.bias;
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
  for (const Entry& entry : entries_) logits[entry.token] = apply(entry, logits[entry.token]);
}

float Rules::looked_up(Index token, float logit) const {
  const auto entry = std::ranges::lower_bound(entries_, token, {}, &Entry::token);
  return entry != entries_.end() && entry->token == token ? apply(*entry, logit) : logit;
}

Finish Rules::ending(const Request& request, Index token) const {
  if (std::ranges::find(request.eos, token) != request.eos.end()) return Finish::Eos;
  if (settings_.position < settings_.min_new_tokens) return Finish::Running;
  for (Index i = 0; i < request.stops.rows(); ++i) {
    const std::span<const Index> stop = request.stops.row(i);
    if (stop.empty() || stop.back() != token || stop.size() > tail_.size() + 1) continue;
    if (std::equal(stop.rbegin() + 1, stop.rend(), tail_.rbegin())) return Finish::Stop;
  }
  return Finish::Running;
}

void Rules::record(Index token) {
  ++drawn_;
  settings_.position = static_cast<Index>(static_cast<std::uint64_t>(settings_.position) + 1);
  if (penalised_) {
    auto entry = std::ranges::lower_bound(entries_, token, {}, &Entry::token);
    if (entry == entries_.end() || entry->token != token) entry = entries_.insert(entry, {token});
    ++entry->in_output;
    listed_[token & kListedMask] = true;
  }
  if (tail_limit_ == 0) return;
  if (tail_.size() == tail_limit_) tail_.erase(tail_.begin());
  tail_.push_back(token);
}

}  // namespace bigru
