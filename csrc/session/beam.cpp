#include "session/beam.h"

#include <numeric>

namespace bigru {

void Beam::make_offers(Executor& executor, Sampler& sampler) {
  const Request& request = rules.request();
  const Index vocabulary = executor.program.vocabulary, width = std::min(request.beams, vocabulary);
  const float* logits = executor.result(row, Role::Logits).data();
  const Normaliser plain(executor.kernels, logits, vocabulary);
  Normaliser gain = plain;
  const float* scores = logits;
  if (rules.adjusts() || rules.bans() || request.processor) {
    float* own = sampler.copy(logits, vocabulary);
    rules.adjust(own);
    if (rules.adjusts()) gain = Normaliser(executor.kernels, own, vocabulary);
    // As in transformers, bans and the processor act on log-probabilities, which are not normalised again.
    rules.ban(own);
    if (request.processor) {
      if (std::isfinite(gain.best)) std::transform(own, own + vocabulary, own, gain);
      gain.best = gain.log_mass = 0;
      executor.pool.call_out(
          [&] { request.processor(rules.row(), history.tokens(), {own, own + vocabulary}); });
    }
    scores = own;
  }

  // The search needs `width` that go on. Only those that end make it look further down.
  Candidates& best = sampler.spare[0];
  std::int32_t* order = sampler.spare[1].ids.data();
  for (Index wanted = width + 1;; wanted *= 2) {
    offers.clear();
    const Index count = sampler.top(scores, vocabulary, std::min(wanted, vocabulary), false, best);
    if (count < 0) row.fault = {Cause::Nan};
    if (count <= 0) return;
    std::iota(order, order + count, 0);
    std::sort(order, order + count, [&](std::int32_t a, std::int32_t b) {
      return std::tie(best.values[b], a) < std::tie(best.values[a], b);
    });
    Index going_on = 0;
    for (Index rank = 0; rank < count && going_on < width; ++rank) {
      const Index token = best.ids[order[rank]];
      const float value = best.values[order[rank]];
      const bool is_certain = value == INFINITY;
      const double total = sum + (is_certain ? 0 : gain(value));
      if (!std::isfinite(total)) return;
      const Finish finish = rules.ending(history, token);
      if (finish == Finish::Running || rank < width)
        offers.push_back({total, 0, token, plain(logits[token]), finish});
      if (is_certain) return;
      going_on += finish == Finish::Running;
    }
    if (going_on == width || count < wanted) return;
  }
}

BeamSearch::BeamSearch(const Sequence& root) : request_(root.rules.request()) {
  if (!root.is_decoding()) {
    if (root.row.alive()) found.emplace_back();
    return;
  }
  Beam& beam = beams_.emplace_back();
  beam.fork(root);
  beam.rules = root.rules;
  beam.output.finish = Finish::Running;
  running_ = 1;
}

void BeamSearch::extend() {
  offers_.clear();
  for (Index parent = 0; parent < running_; ++parent) {
    Beam& beam = beams_[parent];
    if (!beam.row.alive()) return fail(beam.row.fault);
    beam.advance();
    for (Continuation& offer : beam.offers) offer.parent = parent;
    offers_.insert(offers_.end(), beam.offers.begin(), beam.offers.end());
  }
  // A heap, since the walk ends after few of them.
  const auto worse = [](const Continuation& a, const Continuation& b) {
    return std::tie(a.sum, b.parent, b.token) < std::tie(b.sum, a.parent, a.token);
  };
  std::ranges::make_heap(offers_, worse);
  ++length_;
  running_ = 0;
  for (Index rank = 0; !offers_.empty() && running_ < request_.beams; ++rank, offers_.pop_back()) {
    std::ranges::pop_heap(offers_, worse);
    consider(offers_.back(), rank);
  }
  std::swap(beams_, next_);

  if (running_ && beams_[0].rules.exhausted()) {
    for (const Beam& beam : beams()) keep(beam.link, beam.sum, Finish::Length);
    running_ = 0;
  }
  if (running_ && is_settled()) running_ = 0;
  if (!running_ && found.empty()) fail({Cause::AllBanned});
}

double BeamSearch::score(double sum, Index length) const {
  return sum == 0 ? 0 : sum / std::pow(static_cast<double>(length), request_.length_penalty);
}

bool BeamSearch::is_settled() const {
  if (std::ssize(found) < request_.beams) return false;
  if (request_.early_stopping == EarlyStopping::WhenFull) return true;
  const Beam& best = beams_[0];
  if (request_.early_stopping == EarlyStopping::Heuristic)
    return score(best.sum, length_) <= found.back().score;
  const Index budget = best.rules.settings().max_new_tokens;
  return std::max(score(best.sum, length_ + 1), score(best.sum, budget)) <= found.back().score;
}

void BeamSearch::fail(const Fault& why) {
  fault = why;
  found.clear();
  running_ = 0;
}

void BeamSearch::consider(const Continuation& offer, Index rank) {
  const Beam& parent = beams_[offer.parent];
  if (offer.finish != Finish::Running && rank >= request_.beams) return;
  links_.push_back({parent.link, offer.token, offer.logprob});
  if (offer.finish != Finish::Running) return keep(std::ssize(links_) - 1, offer.sum, offer.finish);
  if (std::ssize(next_) == running_) next_.emplace_back();
  Beam& child = next_[running_++];
  child.fork(parent);
  child.rules = parent.rules;
  child.accept(offer.token);
  child.sum = offer.sum;
  child.link = std::ssize(links_) - 1;
}

void BeamSearch::keep(Index link, double sum, Finish finish) {
  const double value = score(sum, length_);
  const auto place = std::ranges::upper_bound(found, value, std::greater{}, &Hypothesis::score);
  if (place - found.begin() >= request_.beams) return;
  Hypothesis hypothesis{std::vector<Index>(length_), std::vector<float>(length_), value, finish};
  for (Index i = length_ - 1; i >= 0; --i, link = links_[link].parent) {
    hypothesis.tokens[i] = links_[link].token;
    hypothesis.logprobs[i] = links_[link].logprob;
  }
  found.insert(place, std::move(hypothesis));
  if (std::ssize(found) > request_.beams) found.pop_back();
}

}  // namespace bigru
