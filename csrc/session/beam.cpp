#include "session/beam.h"

#include <cmath>

#include "session/decode.h"

namespace bigru {
namespace {

// One token of the tree that all of a row's beams share.
struct Link {
  Index parent;  // -1 at the root
  Index token;
  float logprob;
};

struct Continuation {
  double sum;
  Index parent, token;
  float logprob;
};

struct Beam {
  Row row;
  Rules rules;
  double sum = 0;
  Index link = -1;
  std::vector<Continuation> offers;  // room is reserved before the threads fill it
};

// Lists the beam's `most` best continuations, or faults it.
void make_offers(const Executor& executor, Sampler& sampler, Beam& beam, Index most) {
  const Index vocabulary = executor.program.vocabulary;
  const float* logits = executor.result(beam.row, Role::Logits).data();
  const float* adjusted = sampler.adjusted(logits, vocabulary, beam.rules);
  Candidates& best = sampler.spare[0];
  const Index found = sampler.top(adjusted, vocabulary, most, false, best);
  if (found < 0) beam.row.fault = {Cause::Nan};
  if (found <= 0) return;
  const Normaliser plain(executor.kernels, logits, vocabulary);
  const Normaliser gain = adjusted == logits ? plain : Normaliser(executor.kernels, adjusted, vocabulary);
  for (Index i = 0; i < found; ++i) {
    const bool certain = best.values[i] == INFINITY;
    const double sum = beam.sum + (certain ? 0 : gain(best.values[i]));
    if (std::isfinite(sum)) beam.offers.push_back({sum, 0, best.ids[i], plain(logits[best.ids[i]])});
    if (certain) return;
  }
}

// One row's search.
class Search {
 public:
  Search(const Request& request, Index width, double length_penalty)
      : request_(request), width_(width), length_penalty_(length_penalty) {}

  void begin(Row&& row, Index number) {
    Beam& beam = beams_.emplace_back();
    beam.row = std::move(row);
    beam.rules.reset(request_, number);
    if (!beam.row.alive()) {
      if (!beam.row.reported) fault = beam.row.fault;
    } else if (beam.rules.exhausted()) {
      found.emplace_back();
    } else {
      require(!request_.prefix.row(number).empty(), "beam search needs a prefix for every row");
      beam.row.token = static_cast<float>(request_.prefix.row(number).back());
      running_ = 1;
    }
  }

  std::span<Beam> beams() { return {beams_.data(), static_cast<std::size_t>(running_)}; }

  // Moves on to the best of the beams' offers.
  void extend() {
    offers_.clear();
    for (Index parent = 0; parent < running_; ++parent) {
      Beam& beam = beams_[parent];
      if (!beam.row.alive()) return fail(beam.row.fault);
      beam.row.advance();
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
    for (Index rank = 0; !offers_.empty() && running_ < width_; ++rank, offers_.pop_back()) {
      std::ranges::pop_heap(offers_, worse);
      consider(offers_.back(), rank);
    }
    std::swap(beams_, next_);

    if (running_ && beams_[0].rules.exhausted()) {
      for (const Beam& beam : beams()) keep(beam.link, beam.sum, Finish::Length);
      running_ = 0;
    } else if (running_ && std::ssize(found) == width_) {
      const Index budget = beams_[0].rules.settings().max_new_tokens;
      if (std::max(score(beams_[0].sum, length_ + 1), score(beams_[0].sum, budget)) <= found.back().score)
        running_ = 0;
    }
    if (!running_ && found.empty()) fail({Cause::AllBanned});
  }

  std::vector<Hypothesis> found;
  Fault fault;

 private:
  double score(double sum, Index length) const {
    return sum == 0 ? 0 : sum / std::pow(static_cast<double>(length), length_penalty_);
  }

  void fail(const Fault& why) {
    fault = why;
    found.clear();
    running_ = 0;
  }

  void consider(const Continuation& offer, Index rank) {
    const Beam& parent = beams_[offer.parent];
    const Finish finish = parent.rules.ending(request_, offer.token);
    if (finish != Finish::Running && rank >= width_) return;
    links_.push_back({parent.link, offer.token, offer.logprob});
    if (finish != Finish::Running) return keep(std::ssize(links_) - 1, offer.sum, finish);
    if (std::ssize(next_) == running_) next_.emplace_back();
    Beam& child = next_[running_++];
    child.row.copy(parent.row);
    child.row.token = static_cast<float>(offer.token);
    child.rules = parent.rules;
    child.rules.record(offer.token);
    child.sum = offer.sum;
    child.link = std::ssize(links_) - 1;
  }

  void keep(Index link, double sum, Finish finish) {
    const double value = score(sum, length_);
    const auto place = std::ranges::upper_bound(found, value, std::greater{}, &Hypothesis::score);
    if (place - found.begin() >= width_) return;
    Hypothesis hypothesis{std::vector<Index>(length_), std::vector<float>(length_), value, finish};
    for (Index i = length_ - 1; i >= 0; --i, link = links_[link].parent) {
      hypothesis.tokens[i] = links_[link].token;
      hypothesis.logprobs[i] = links_[link].logprob;
    }
    found.insert(place, std::move(hypothesis));
    if (std::ssize(found) > width_) found.pop_back();
  }

  const Request& request_;
  Index width_;
  double length_penalty_;
  Index running_ = 0, length_ = 0;
  std::vector<Beam> beams_, next_;  // each keeps its memory from step to step
  std::vector<Link> links_;
  std::vector<Continuation> offers_;
};

void run_searches(Executor& executor, std::vector<Search>& searches, Index most_offers) {
  const std::span<Sampler> samplers = executor.samplers();
  const Index work = (executor.program.vocabulary + 1024) * 2 * Sampler::kWorkPerLogit;
  std::vector<Beam*> live;
  std::vector<Row*> rows;
  for (;;) {
    live.clear();
    for (Search& search : searches)
      for (Beam& beam : search.beams()) live.push_back(&beam);
    if (live.empty()) return;
    for (Index first = 0; first < std::ssize(live); first += kChunkRows) {
      rows.clear();
      for (Index i = first; i < std::min(first + kChunkRows, std::ssize(live)); ++i) {
        live[i]->offers.clear();
        live[i]->offers.reserve(most_offers);
        rows.push_back(&live[i]->row);
      }
      executor.step(rows, bit(Role::Logits));
      executor.pool.split(std::ssize(rows), work, [&](int slice, Index begin, Index end) {
        for (Index i = begin; i < end; ++i)
          if (rows[i]->alive()) make_offers(executor, samplers[slice], *live[first + i], most_offers);
      });
    }
    for (Search& search : searches)
      if (!search.beams().empty()) search.extend();
  }
}

}  // namespace

std::vector<std::vector<Hypothesis>> beam_search(Executor& executor, std::span<const Row> rows,
                                                 const Request& request, Index width, double length_penalty,
                                                 std::vector<RowFault>& faults) {
  const Index total = std::ssize(rows), vocabulary = executor.program.vocabulary;
  require(width >= 1, "there must be at least one beam");
  require(executor.program.has(Phase::Step), "this plan has no decoder");
  request.validate(total, vocabulary);
  // Among this many of one beam's continuations, at least `width` do not end.
  const Index most_offers =
      std::min(std::min(width, vocabulary) + std::ssize(request.eos) + request.stops.rows(), vocabulary);
  const Index chunk = std::max<Index>(kChunkRows / width, 1);

  std::vector<std::vector<Hypothesis>> results;
  for (Index first = 0; first < total; first += chunk) {
    std::vector<Row> roots(std::min(chunk, total - first));
    for (Index i = 0; i < std::ssize(roots); ++i) roots[i].copy(rows[first + i]);
    feed(executor, roots, first, request.prefix, 1);
    std::vector<Search> searches;
    searches.reserve(roots.size());
    for (Index i = 0; i < std::ssize(roots); ++i)
      searches.emplace_back(request, width, length_penalty).begin(std::move(roots[i]), first + i);
    run_searches(executor, searches, most_offers);
    for (Search& search : searches) {
      if (search.fault.cause != Cause::None) faults.push_back({std::ssize(results), search.fault});
      results.push_back(std::move(search.found));
    }
  }
  return results;
}

}  // namespace bigru
