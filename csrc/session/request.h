// How to decode, and how that applies to one row. `bigru_rt/_backends/interface.py` defines each field.
#pragma once

#include <bitset>
#include <span>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace bigru {

struct Settings {
  enum Flags : std::uint32_t { CompoundRepetition = 1, TopKKeepsTies = 2, TopPMustExceed = 4 };

  std::uint64_t seed = 0, stream = 0;
  Index position = 0, max_new_tokens = 0, min_new_tokens = 0, top_k = 0;
  double top_p = 1;
  float min_p = 0, temperature = 0, repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  std::uint32_t flags = 0;

  // By its bits: a denormal temperature is not zero, though the kernels' arithmetic says so.
  bool greedy() const;
};

struct Seen {
  Index token, in_prompt, in_output;
};

struct Bias {
  Index token;
  double bias;
};

// No offsets means that every row is empty; a single row stands for every row.
template <class T>
struct Ragged {
  std::vector<T> data;
  std::vector<Index> offsets;

  Index rows() const { return offsets.empty() ? 0 : std::ssize(offsets) - 1; }
  std::span<const T> row(Index i) const {
    if (rows() == 0) return {};
    if (rows() == 1) i = 0;
    return {data.data() + offsets[i], data.data() + offsets[i + 1]};
  }
  bool fits(Index count) const {
    for (Index i = 0; i < rows(); ++i)
      if (offsets[i] < 0 || offsets[i] > offsets[i + 1] || offsets[i + 1] > std::ssize(data)) return false;
    return rows() <= 1 || rows() == count;
  }
};

struct Request {
  std::vector<Settings> settings;
  bool streams_count_up = false;
  Ragged<Seen> seen;
  Ragged<Bias> bias;
  Ragged<Index> prefix, stops, tail;
  std::vector<float> logits;
  std::vector<Index> eos;
  Index pad_id = 0;
  bool logprobs = false, attention = false;

  // Throws std::invalid_argument where using the request would leave an array.
  void validate(Index rows, Index vocabulary) const;
};

enum class Finish : std::uint8_t { Running, Eos, Stop, Length, Fault };

// One row's settings and history.
class Rules {
 public:
  void reset(const Request& request, Index row);

  const Settings& settings() const { return settings_; }
  bool adjusts() const { return !entries_.empty(); }
  bool exhausted() const { return drawn_ >= settings_.max_new_tokens; }

  // Applies bias, bans and penalties. A higher logit never comes out lower, which screening relies on.
  void adjust(float* logits) const;
  float adjusted(Index token, float logit) const {
    return listed_[token & kListedMask] ? looked_up(token, logit) : logit;
  }

  // Whether drawing this token next would end the row, its budget aside.
  Finish ending(const Request& request, Index token) const;
  void record(Index token);

 private:
  struct Entry {
    Index token;
    Index in_prompt = 0, in_output = 0;
    float bias = 0;
    bool is_eos = false;
  };
  float apply(const Entry& entry, float logit) const;
  float looked_up(Index token, float logit) const;

  static constexpr Index kListedMask = 2047;

  Settings settings_;
  bool penalised_ = false;
  Index drawn_ = 0;
  std::vector<Entry> entries_;  // by token
  std::vector<Index> tail_;     // the last outputs, as many as a stop sequence can look back
  std::size_t tail_limit_ = 0;
  std::bitset<kListedMask + 1> listed_;  // the low bits of the entries' tokens, which spare most searches
};

}  // namespace bigru
