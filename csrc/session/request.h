// How to decode some rows. `Request` in `bigru_rt/_backends/interface.py` defines each field.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "session/history.h"
#include "session/settings.h"
#include "session/suffix_set.h"

namespace bigru {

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

// The UTF-8 bytes of each token: first as it reads within a text, then as it reads at the start of one.
struct Spellings {
  std::span<const std::uint8_t> bytes;
  std::span<const Index> offsets;

  // Empty for a token that is unknown.
  std::span<const std::uint8_t> of(Index token, bool opens_text) const;
};

enum class EarlyStopping { Never, Heuristic, WhenFull };

// Whoever makes a request keeps the memory behind its spans alive.
struct Request {
  std::vector<Settings> settings;
  bool streams_count_up = false;
  Ragged<Seen> seen;
  Ragged<Bias> bias;
  std::span<const float> dense_bias;

  Ragged<Index> prompt;
  Index bos_id = -1, pad_id = 0;
  std::vector<Index> eos;
  SuffixSet stops, stop_texts;
  Spellings spellings;
  SuffixSet bad_words;  // each word but its last token, which is the value
  bool logprobs = false, attention = false;

  Index beams = 1;
  double length_penalty = 1;
  EarlyStopping early_stopping = EarlyStopping::Never;

  // The caller's own code, run on the calling thread. What it throws ends the call.
  std::function<void(Index row, std::span<const Index> tokens, std::span<float> scores)> processor;
  std::function<void()> on_step;
  std::function<void()> on_feed;  // after the steps that only feed the prompt

  // Throws std::invalid_argument where using the request would leave an array.
  void validate(Index rows, Index vocabulary) const;
};

// The lists as suffixes. With `last_is_value`, each one's last item is split off as its value.
SuffixSet suffixes_of(const Ragged<Index>& lists, bool last_is_value = false);

}  // namespace bigru
