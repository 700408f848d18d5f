// One row's beam search, by the rules of `Session.beam_search` in `bigru_rt/_backends/interface.py`.
#pragma once

#include "session/sequence.h"

namespace bigru {

struct Hypothesis {
  std::vector<Index> tokens;
  std::vector<float> logprobs;
  double score = 0;
  Finish finish = Finish::Length;
};

struct Continuation {
  double sum;
  Index parent, token;
  float logprob;
  Finish finish;
};

struct Beam : Sequence {
  double sum = 0;
  Index link = -1;
  std::vector<Continuation> offers;

  // After a step: lists the continuations that the search could choose, or faults the row. Without a
  // processor it neither allocates nor throws, given `reserve_offers`.
  void make_offers(Executor& executor, Sampler& sampler);
  void reserve_offers(Index vocabulary) { offers.reserve(std::min(2 * rules.request().beams, vocabulary)); }
};

class BeamSearch {
 public:
  // From a copy of a sequence that has begun.
  explicit BeamSearch(const Sequence& root);

  // Those that are running; none once the search is over.
  std::span<Beam> beams() { return {beams_.data(), static_cast<std::size_t>(running_)}; }
  Index length() const { return length_; }
  // Moves on to the best of the beams' offers.
  void extend();

  std::vector<Hypothesis> found;  // best first
  Fault fault;

 private:
  // One token of the tree that all beams share.
  struct Link {
    Index parent;  // -1 at the root
    Index token;
    float logprob;
  };

  double score(double sum, Index length) const;
  bool is_settled() const;
  void fail(const Fault& why);
  void consider(const Continuation& offer, Index rank);
  void keep(Index link, double sum, Finish finish);

  const Request& request_;
  Index running_ = 0, length_ = 0;
  std::vector<Beam> beams_, next_;  // each keeps its memory from step to step
  std::vector<Link> links_;
  std::vector<Continuation> offers_;
};

}  // namespace bigru
