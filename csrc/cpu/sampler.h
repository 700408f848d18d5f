// The fused sampler: penalties, temperature, top-k, top-p, min-p and the draw, without sorting.
#pragma once

#include "cpu/row.h"
#include "session/rules.h"

namespace bigru {

std::array<std::uint32_t, 4> philox(std::array<std::uint32_t, 4> counter, std::array<std::uint32_t, 2> key);

// The next float down, past the denormals, which compare as zero.
float just_below(float x);

// A value above -inf that the k best values reach, and others only by a tie. If fewer than k lie above -inf,
// all of those reach it. NaN if a value is.
float floor_of_best(const Kernels& kernels, const float* values, Index n, Index k);

struct Draw {
  Index token = 0;
  Index kept = 0;
  Cause cause = Cause::None;
};

// log_softmax(logits)[i] is normaliser(logits[i]).
struct Normaliser {
  Normaliser(const Kernels& kernels, const float* logits, Index n);
  float operator()(float logit) const { return (logit - best) - log_mass; }

  float best, log_mass;
};

// Some of the vocabulary, in id order.
struct Candidates {
  Storage<std::int32_t> ids;
  Storage<float> values;

  void reserve(Index n) {
    ids.reserve(n + 16);  // Kernels::collect writes whole vectors
    values.reserve(n);
  }

  // Returns how many of the first `count` remain. A NaN does.
  Index drop_below(float floor, Index count) {
    Index kept = 0;
    for (Index i = 0; i < count; ++i) {
      ids[kept] = ids[i];
      values[kept] = values[i];
      kept += !(values[i] < floor);
    }
    return kept;
  }
};

// One thread's scratch. Nothing allocates or throws after reserve().
class alignas(128) Sampler {
 public:
  // The work of one draw for each logit, as ThreadPool counts it.
  static constexpr Index kWorkPerLogit = 8;

  void reserve(const Kernels& kernels, Index vocabulary);

  Draw draw(const float* logits, Index n, const Rules& rules);

  // A copy to change, valid until the next copy or draw.
  float* copy(const float* logits, Index n) {
    std::copy_n(logits, n, adjusted_.data());
    return adjusted_.data();
  }
  // Draws from adjusted values, returning a place among them. `top_k` is 0 for all.
  Draw choose(const float* values, Index n, Index top_k, const Settings& settings);
  Draw choose(const float* values, Index n, const Settings& settings) {
    return choose(values, n, settings.top_k < n ? settings.top_k : 0, settings);
  }
  // Like floor_of_best, but more values may reach it: few, if n is at least 32 k and 512.
  float rough_floor(const float* values, Index n, Index k);
  // Puts the k best values above -inf in `best`, and returns their number, or -1 for a NaN.
  Index top(const float* values, Index n, Index k, bool keep_ties, Candidates& best);

  // Scratch for callers, which the methods above leave alone.
  Candidates spare[2];

 private:
  struct Cut {
    float value;                            // the last value that is kept
    std::span<const std::int32_t> dropped;  // the places that tie with it and are not
  };
  Cut find_cut(const float* values, const float* weights, Index n, double goal);
  Draw first_best(const float* values, Index n, float best);
  Index pick(const float* values, Index n, const Settings& settings);

  const Kernels* kernels_ = nullptr;
  Storage<float> adjusted_, weights_, maxima_, narrowed_weights_;
  Storage<std::int32_t> places_;
  Storage<double> block_mass_;
  Candidates best_, narrowed_;
};

}  // namespace bigru
