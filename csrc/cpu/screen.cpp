#include "cpu/screen.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

namespace bigru {

std::unique_ptr<Screen> Screen::of(const Kernels& kernels, const float* weight, Index width, Index depth,
                                   Format format, bool held_anyway) {
  constexpr Index kLeastWeights = 1 << 17, kLeastWidth = 512, kLargestCopied = 1 << 22;
  if (format == Format::Int8 || width * depth < kLeastWeights || width < kLeastWidth || depth > kMaxInt8Depth)
    return nullptr;
  if (!std::all_of(weight, weight + width * depth, [](float w) { return std::abs(w) < 1e12f; }))
    return nullptr;
  // Rescoring reads scattered rows, and on small pages each costs a walk of the page tables.
  const bool copies = !held_anyway && width * depth <= kLargestCopied;
  return std::unique_ptr<Screen>(new Screen(kernels, weight, width, depth, format, copies));
}

void Screen::hold(const float* weight, Format format, bool copies) {
  const bool rounds = format != Format::Float32;
  const Index pitch = rounds ? round_up(depth_, kernels_.lanes) / 2 : depth_;
  dense_ = {rounds ? Format::RowMajorBfloat16 : Format::RowMajor,
            reinterpret_cast<const std::uint32_t*>(weight),
            nullptr,
            width_,
            depth_,
            pitch,
            centred_.matrix().panels,
            centred_.matrix().padding};
  if (!rounds && !copies) return;
  copy_.reserve(width_ * pitch, 0, kWorthHugePages);
  dense_.words = copy_.data();
  if (!rounds) {
    std::memcpy(copy_.data(), weight, copy_.bytes());
    return;
  }
  std::fill_n(copy_.data(), width_ * pitch, 0);
  for (Index i = 0; i < width_; ++i) {
    for (Index k = 0; k < depth_; ++k) {
      const auto bits = std::bit_cast<std::uint32_t>(round_to_bfloat16(weight[i * depth_ + k]));
      copy_[i * pitch + k / 2] |= k % 2 ? bits : bits >> 16;
    }
  }
}

// The weights as the dense layer has them.
void Screen::read_row(Index i, float* row) const {
  const std::uint32_t* words = dense_.words + i * dense_.groups;
  if (dense_.format == Format::RowMajor) {
    std::memcpy(row, words, depth_ * sizeof(float));
    return;
  }
  for (Index k = 0; k < depth_; ++k)
    row[k] = std::bit_cast<float>(k % 2 ? words[k / 2] & 0xffff0000 : words[k / 2] << 16);
}

// An outlying activation often meets small weights. Moving each column's scale into its activation makes
// the bound follow the spread of the logits, not the size of the outlier.
void Screen::measure_columns() {
  std::vector<double> sums(depth_), spreads(depth_);
  std::vector<float> row(depth_);
  for (Index i = 0; i < width_; ++i) {
    read_row(i, row.data());
    for (Index k = 0; k < depth_; ++k) sums[k] += row[k];
  }
  for (double& sum : sums) sum /= static_cast<double>(width_);
  for (Index i = 0; i < width_; ++i) {
    read_row(i, row.data());
    for (Index k = 0; k < depth_; ++k) {
      const double deviation = row[k] - sums[k];
      spreads[k] += deviation * deviation;
    }
  }
  const double typical = std::accumulate(spreads.begin(), spreads.end(), 0.0) / static_cast<double>(depth_);
  balance_.reserve(depth_);
  mean_.reserve(depth_);
  for (Index k = 0; k < depth_; ++k) {
    const double exponent = typical > 0 ? std::clamp(std::log2(spreads[k] / typical) / 2, -20.0, 20.0) : 0;
    balance_[k] = std::ldexp(1.0f, static_cast<int>(std::lround(exponent)));
    mean_[k] = static_cast<float>(sums[k] / balance_[k]);
  }
}

Screen::Screen(const Kernels& kernels, const float* weight, Index width, Index depth, Format format,
               bool copies)
    : kernels_(kernels), width_(width), depth_(depth), centred_(kernels, {width, depth}, Format::Int8, true) {
  const Index padded = round_up(width_, 3 * kernels_.lanes);
  hold(weight, format, copies);
  measure_columns();
  double mean_squares = 0;
  for (Index k = 0; k < depth_; ++k) mean_squares += double{mean_[k]} * mean_[k];

  std::vector<float> w(depth_), row(depth_);
  std::vector<std::int8_t> bytes(depth_);
  for (Storage<float>* factors : {&error_, &norm_}) {
    factors->reserve(padded);
    std::fill_n(factors->data(), padded, 0.0f);
  }
  const double rounding = static_cast<double>(depth_ + 32) * FLT_EPSILON;
  centred_.fill(nullptr, [&](Index i) {
    read_row(i, w.data());
    for (Index k = 0; k < depth_; ++k) w[k] /= balance_[k];
    for (Index k = 0; k < depth_; ++k) row[k] = w[k] - mean_[k];
    const double scale = quantize_weights(row.data(), depth_, bytes.data());  // as Packed will
    double own = 0, coarse = 0, lost = 0;
    for (Index k = 0; k < depth_; ++k) {
      const double rounded = scale * bytes[k], miss = double{w[k]} - mean_[k] - rounded;
      own += double{w[k]} * w[k];
      coarse += rounded * rounded;
      lost += miss * miss;
    }
    const double sizes = std::sqrt(own) + std::sqrt(mean_squares) + std::sqrt(coarse);
    error_[i] = static_cast<float>((std::sqrt(lost) + rounding * sizes) * 1.001 + 1e-15);
    norm_[i] = static_cast<float>(std::sqrt(coarse) * 1.001);
    return row.data();
  });
  bounds_ = {balance_.data(), centred_.matrix(), mean_.data(), error_.data(), norm_.data()};
}

// Computes the logits of these tokens.
void Screen::rescore(const ProductRow& row, const Rules& rules, Candidates& tokens, Index count) const {
  for (Index i = 0; i < count; ++i) __builtin_prefetch(row.addend + tokens.ids[i]);
  kernels_.rescore(dense_, row.x, tokens.ids.data(), count, tokens.values.data());
  for (Index i = 0; i < count; ++i)
    tokens.values[i] = rules.adjusted(tokens.ids[i], tokens.values[i] + row.addend[tokens.ids[i]]);
}

Draw Screen::draw(Sampler& sampler, const ProductRow& row, const Rules& rules, Index& extra) const {
  const Index k = rules.settings().greedy() ? 1 : rules.settings().top_k;
  Candidates &likely = sampler.spare[0], &rivals = sampler.spare[1];
  rules.adjust(row.out);
  rules.ban(row.out);  // a bound of -inf is never rescored
  const float high = sampler.rough_floor(row.out, width_, k);
  if (std::isnan(high)) {  // there is no bound, as when an activation is huge or not finite
    std::iota(rivals.ids.data(), rivals.ids.data() + width_, 0);
    rescore(row, rules, rivals, extra = width_);
    rules.ban(rivals.values.data());
    return sampler.choose(rivals.values.data(), width_, k, rules.settings());
  }
  Index found = kernels_.collect(row.out, width_, high, INFINITY, likely.ids.data());
  rescore(row, rules, likely, found);

  // k logits reach `floor`, so a token whose bound does not is out.
  const float floor = floor_of_best(kernels_, likely.values.data(), found, k);
  if (std::isnan(floor)) return {0, 0, Cause::Nan};
  Index others =
      floor < high ? kernels_.collect(row.out, width_, floor, just_below(high), rivals.ids.data()) : 0;
  rescore(row, rules, rivals, others);
  extra = std::max<Index>(found + others - k, 0);
  found = likely.drop_below(floor, found);
  others = rivals.drop_below(floor, others);

  // Both lists are in id order. Merge them from the back, in place.
  for (Index a = found, b = others; b > 0;) {
    const Index to = a + b - 1;
    const bool rival = a == 0 || rivals.ids[b - 1] > likely.ids[a - 1];
    const Candidates& source = rival ? rivals : likely;
    const Index from = rival ? --b : --a;
    likely.ids[to] = source.ids[from];
    likely.values[to] = source.values[from];
  }
  Draw draw = sampler.choose(likely.values.data(), found + others, k, rules.settings());
  if (draw.cause == Cause::None) draw.token = likely.ids[draw.token];
  return draw;
}

Index Screen::settle_best(Sampler& sampler, const ProductRow& row, Index k) const {
  Candidates& chosen = sampler.spare[0];
  const auto compute = [&](Index count) {
    kernels_.rescore(dense_, row.x, chosen.ids.data(), count, chosen.values.data());
    for (Index i = 0; i < count; ++i) chosen.values[i] += row.addend[chosen.ids[i]];
  };
  // The outputs with the k best bounds all reach `floor`, so one whose bound does not is out.
  Index count = width_;
  if (sampler.top(row.out, width_, k, false, chosen) == k) {
    compute(k);
    const float floor = *std::min_element(chosen.values.data(), chosen.values.data() + k);
    count = kernels_.collect(row.out, width_, floor, INFINITY, chosen.ids.data());
  } else {  // a bound is NaN, or nearly all are -inf
    std::iota(chosen.ids.data(), chosen.ids.data() + width_, 0);
  }
  compute(count);
  for (Index i = 0; i < count; ++i) row.out[chosen.ids[i]] = chosen.values[i];
  return count - k;
}

int ScreenPolicy::next_planes() {
  constexpr Index kRetryAfter = 512;  // the inputs may have changed since the cheaper way lost
  if (++steps_ > kRetryAfter && planes_ != 1) change_to(planes_ == 0 ? 2 : 1);
  return planes_;
}

// Rescoring a token costs about as much as one plane over 40 tokens, or the dense layer over 10.
void ScreenPolicy::observe(double rescored_share) {
  share_ += (rescored_share - share_) / 8;
  if (planes_ == 1 && share_ > 1.0 / 40) {
    change_to(2);
  } else if (planes_ == 2 && share_ > 1.0 / 16) {
    change_to(0);
  }
}

void ScreenPolicy::change_to(int planes) {
  planes_ = planes;
  steps_ = 0;
  share_ = 0;
}

}  // namespace bigru
