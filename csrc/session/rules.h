// What a request means for one sequence's next token.
#pragma once

#include <bitset>
#include <cmath>

#include "session/request.h"

namespace bigru {

class Rules {
 public:
  // For row number `row` of a validated request, which must outlive the rules.
  // Throws std::invalid_argument if a rule looks further back than the history goes.
  void reset(const Request& request, Index row, Index vocabulary, const History& history);

  const Request& request() const { return *request_; }
  Index row() const { return row_; }
  const Settings& settings() const { return settings_; }
  bool exhausted() const { return drawn_ >= settings_.max_new_tokens; }

  // Applies bias and penalties. A higher logit never comes out lower, which screening relies on.
  bool adjusts() const { return !entries_.empty() || !dense_bias_.empty(); }
  void adjust(float* logits) const;
  float adjusted(Index token, float logit) const {
    if (!dense_bias_.empty()) logit = biased(logit, dense_bias_[token]);
    return listed_[token & kListedMask] ? looked_up(token, logit) : logit;
  }

  // Rules out the tokens that would repeat an n-gram or complete a bad word.
  bool bans() const { return !banned_.empty(); }
  void ban(float* scores) const {
    for (Index token : banned_) scores[token] = -INFINITY;
  }

  // Whether drawing this token next would end the sequence, its budget aside. It does not allocate.
  Finish ending(const History& history, Index token) const;
  // Takes note of the token that the history has just gained.
  void record(const History& history);

 private:
  struct Entry {
    Index token;
    Index in_prompt = 0, in_output = 0;
    float bias = 0;
    bool is_eos = false;
  };

  static float biased(float logit, float bias) {
    const float sum = logit + bias;
    return bias == -INFINITY ? bias : sum;
  }
  float apply(const Entry& entry, float logit) const;
  float looked_up(Index token, float logit) const;
  void list_entries(const History& history);
  void find_bans(const History& history);
  bool completes_stop_text(Index token) const;
  void spell(Index token, bool is_output);

  static constexpr Index kListedMask = 2047;

  const Request* request_ = nullptr;
  Index row_ = 0, vocabulary_ = 0, drawn_ = 0;
  Settings settings_;
  std::span<const float> dense_bias_;
  std::vector<Entry> entries_;           // by token
  std::bitset<kListedMask + 1> listed_;  // the low bits of the entries' tokens, which spare most searches
  std::vector<Index> banned_;
  std::vector<std::uint8_t> text_;  // the end of the output, as far as a stop text can look back
  bool text_has_begun_ = false;
};

}  // namespace bigru
