// Exact screening of the output layer: int8 bounds on every logit, float32 for the few that could be drawn.
// docs/screening.md has the proof.
#pragma once

#include "cpu/sampler.h"
#include "cpu/weights.h"

namespace bigru {

class Screen {
 public:
  // Null where the layer is too small to gain, or its weights lie outside what the proof covers.
  // With bfloat16 it screens their rounded values. Unless it `has_copy`, the weights must outlive it; if they
  // are `held_anyway`, it makes none in float32.
  static std::unique_ptr<Screen> of(const Kernels& kernels, const float* weight, Index width, Index depth,
                                    Format format, bool held_anyway = true);

  // The layer itself, which gives the logits that the draws are exact for.
  const Matrix& dense() const { return dense_; }
  bool has_copy() const { return copy_.capacity() > 0; }
  Index dense_bytes() const { return dense_.width * dense_.groups * Index{sizeof(std::uint32_t)}; }

  const Bounds& bounds() const { return bounds_; }
  Index bytes() const { return centred_.bytes() + error_.bytes() + norm_.bytes(); }

  // Whether k are so few of the outputs that screening can pay.
  static bool pays(Index k, Index width) { return k > 0 && k <= width / 32; }
  bool serves(const Settings& settings) const { return settings.greedy() || pays(settings.top_k, width_); }

  // Turns the bounds in `row.out` into exact values wherever they could be among the k largest. Returns how
  // many more than k that took.
  Index settle_best(Sampler& sampler, const ProductRow& row, Index k) const;

  // What Sampler::draw gives on the float32 logits, from `row.out` as Kernels::upper_bounds left it.
  // Sets `extra` to the number of tokens rescored beyond the top k.
  Draw draw(Sampler& sampler, const ProductRow& row, const Rules& rules, Index& extra) const;

 private:
  Screen(const Kernels& kernels, const float* weight, Index width, Index depth, Format format, bool copies);
  void hold(const float* weight, Format format, bool copies);
  void read_row(Index i, float* row) const;
  void measure_columns();
  void rescore(const ProductRow& row, const Rules& rules, Candidates& tokens, Index count) const;

  const Kernels& kernels_;
  Index width_, depth_;
  Storage<std::uint32_t> copy_;
  Matrix dense_;
  Storage<float> balance_, mean_, error_, norm_;
  Packed centred_;
  Bounds bounds_{};
};

// Chooses between 8-bit activations, 16-bit ones and the dense layer, by how much rescoring each has needed.
// The choice changes the time only, never the token.
class ScreenPolicy {
 public:
  // The planes for the next step, or 0 for the dense layer.
  int next_planes();
  void observe(double rescored_share);

 private:
  void change_to(int planes);

  int planes_ = 1;
  Index steps_ = 0;  // since the last change
  double share_ = 0;
};

}  // namespace bigru
