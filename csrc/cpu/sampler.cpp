#include "cpu/sampler.h"

#include <bit>
#include <cfloat>
#include <cmath>

namespace bigru {
namespace {

constexpr Index kBlock = 128;  // the draw skips whole blocks by their mass
constexpr double kTopPSlack = 1e-9;

// Whole numbers in the order of the floats.
Index rank_of(float x) {
  const std::int32_t bits = std::bit_cast<std::int32_t>(x);
  return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

float of_rank(Index rank) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(rank < 0 ? -rank | Index{1} << 31 : rank));
}

double uniform(const Settings& settings) {
  const auto low = [](std::uint64_t x) { return static_cast<std::uint32_t>(x); };
  const auto position = static_cast<std::uint64_t>(settings.position);
  const auto words =
      philox({low(position), low(position >> 32), low(settings.stream), low(settings.stream >> 32)},
             {low(settings.seed), low(settings.seed >> 32)});
  return static_cast<double>((std::uint64_t{words[0]} << 32 | words[1]) >> 11) * 0x1p-53;
}

}  // namespace

float just_below(float x) {
  if (x == 0 || x == FLT_MIN) return x == 0 ? -FLT_MIN : 0;
  return of_rank(rank_of(x) - 1);
}

float floor_of_best(const Kernels& kernels, const float* values, Index n, Index k) {
  const auto reaching = [&](float floor) {
    return static_cast<Index>(kernels.mass(values, nullptr, n, floor));
  };
  const Range range = kernels.range(values, n);
  if (range.has_nan) return NAN;
  Index count = reaching(-FLT_MAX);
  if (count < k) return -FLT_MAX;
  Index low = rank_of(range.low);
  for (Index high = rank_of(range.high); count > k && low < high;) {
    // Masks, since a branch here would go wrong every other time.
    const Index middle = (low + high + 1) >> 1, above = reaching(of_rank(middle)),
                enough = -Index{above >= k};
    low += (middle - low) & enough;
    count += (above - count) & enough;
    high += (middle - 1 - high) & ~enough;
  }
  return std::abs(of_rank(low)) < FLT_MIN ? 0 : of_rank(low);
}

std::array<std::uint32_t, 4> philox(std::array<std::uint32_t, 4> c, std::array<std::uint32_t, 2> key) {
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t a = std::uint64_t{0xD2511F53} * c[0], b = std::uint64_t{0xCD9E8D57} * c[2];
    c = {static_cast<std::uint32_t>(b >> 32) ^ c[1] ^ key[0], static_cast<std::uint32_t>(b),
         static_cast<std::uint32_t>(a >> 32) ^ c[3] ^ key[1], static_cast<std::uint32_t>(a)};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return c;
}

Normaliser::Normaliser(const Kernels& kernels, const float* logits, Index n)
    : best(kernels.range(logits, n).high),
      log_mass(static_cast<float>(std::log(kernels.exponentiate(logits, n, best, 1, nullptr)))) {}

void Sampler::reserve(const Kernels& kernels, Index vocabulary) {
  kernels_ = &kernels;
  for (Storage<float>* floats : {&adjusted_, &weights_, &maxima_, &narrowed_weights_})
    floats->reserve(vocabulary);
  for (Candidates* candidates : {&best_, &narrowed_, &spare[0], &spare[1]}) candidates->reserve(vocabulary);
  places_.reserve(vocabulary + 16);
  block_mass_.reserve(ceil_div(vocabulary, kBlock));
}

// Finds where the values, best first and ties in order, first weigh `goal`, which is positive.
// Each round halves the range of values a few times, then drops all that lies outside it.
Sampler::Cut Sampler::find_cut(const float* values, const float* weights, Index n, double goal) {
  constexpr int kHalvings = 4;
  const std::int32_t* ids = nullptr;
  double above = 0;
  for (;;) {
    auto [low, high, has_nan] = kernels_->range(values, n);
    if (!(low <= high)) return {-FLT_MAX, {}};
    double passed = 0;
    for (int i = 0; i < kHalvings && low < high; ++i) {
      const float half_way = low / 2 + high / 2, middle = half_way > low && half_way < high ? half_way : high;
      const double mass = kernels_->mass(values, weights, n, middle);
      if (above + mass >= goal) {
        low = middle;
      } else {
        high = just_below(middle);
        passed = mass;
      }
    }
    above += passed;
    n = kernels_->collect(values, n, low, high, places_.data());
    for (Index i = 0; i < n; ++i) {
      const std::int32_t place = places_[i];
      narrowed_.ids[i] = ids ? ids[place] : place;
      narrowed_.values[i] = values[place];
      if (weights) narrowed_weights_[i] = weights[place];
    }
    ids = narrowed_.ids.data();
    values = narrowed_.values.data();
    if (weights) weights = narrowed_weights_.data();
    if (n > 1 && low < high) continue;
    Index kept = 0;
    for (; kept < n && above < goal; ++kept) above += weights ? weights[kept] : 1;
    return {low, {ids + kept, ids + n}};
  }
}

float Sampler::rough_floor(const float* values, Index n, Index k) {
  // At least k values reach the k-th best of the groups' maxima, and few more do.
  const Index groups = round_up(4 * std::min(k, n), 64);
  if (groups == 0 || n < 4 * groups) return kernels_->range(values, n).has_nan ? NAN : -FLT_MAX;
  if (kernels_->group_maxima(values, n, groups, maxima_.data())) return NAN;
  return floor_of_best(*kernels_, maxima_.data(), groups, k);
}

Index Sampler::top(const float* values, Index n, Index k, bool keep_ties, Candidates& best) {
  const float floor = rough_floor(values, n, k);
  if (std::isnan(floor)) return -1;
  const Index found = kernels_->collect(values, n, floor, INFINITY, best.ids.data());
  for (Index i = 0; i < found; ++i) best.values[i] = values[best.ids[i]];
  if (found <= k) return found;

  const Cut cut = find_cut(best.values.data(), nullptr, found, static_cast<double>(k));
  if (!keep_ties)
    for (std::int32_t place : cut.dropped) best.values[place] = -INFINITY;
  return best.drop_below(cut.value, found);
}

Draw Sampler::first_best(const float* values, Index n, float best) {
  constexpr Index kStride = 1024;
  for (Index start = 0; start < n; start += kStride)
    if (kernels_->collect(values + start, std::min(kStride, n - start), best, best, places_.data()))
      return {start + places_[0], 1};
  return {0, 0, Cause::Nan};  // the caller's logits changed under us
}

Index Sampler::pick(const float* values, Index n, const Settings& settings) {
  const Index blocks = ceil_div(n, kBlock);
  double total = 0;
  for (Index b = 0, start = 0; b < blocks; ++b, start += kBlock)
    total += block_mass_[b] =
        kernels_->mass(values + start, &weights_[start], std::min(kBlock, n - start), -FLT_MAX);
  const double goal = uniform(settings) * total;
  double running = 0;
  Index block = 0;
  while (block + 1 < blocks && running + block_mass_[block] <= goal) running += block_mass_[block++];
  for (Index i = block * kBlock; i < n; ++i)
    if ((running += weights_[i]) > goal) return i;
  Index last = n - 1;  // rounding left the goal at the very end
  while (last > 0 && !(weights_[last] > 0)) --last;
  return last;
}

Draw Sampler::choose(const float* values, Index n, Index top_k, const Settings& settings) {
  if (top_k > 0 && !settings.greedy()) {
    const Index found = top(values, n, top_k, settings.flags & Settings::TopKKeepsTies, best_);
    if (found <= 0) return {0, 0, found ? Cause::Nan : Cause::AllBanned};
    Draw draw = choose(best_.values.data(), found, 0, settings);
    draw.token = best_.ids[draw.token];
    return draw;
  }
  const auto [low, best, has_nan] = kernels_->range(values, n);
  if (has_nan || best == -INFINITY) return {0, 0, has_nan ? Cause::Nan : Cause::AllBanned};
  if (settings.greedy() || best == INFINITY) return first_best(values, n, best);

  const float temperature = std::clamp(settings.temperature, FLT_MIN, FLT_MAX);
  const double total = kernels_->exponentiate(values, n, best, temperature, weights_.data());
  Cut cut{-FLT_MAX, {}};
  if (settings.top_p < 1) {
    const bool exceed = settings.flags & Settings::TopPMustExceed;
    const double goal = settings.top_p * total * (exceed ? 1 + kTopPSlack : 1 - kTopPSlack);
    cut = find_cut(values, weights_.data(), n,
                   std::max(exceed ? std::nextafter(goal, DBL_MAX) : goal, DBL_MIN));
  }
  for (std::int32_t place : cut.dropped) weights_[place] = -1;  // below any min_p
  const Index kept = kernels_->filter(values, weights_.data(), n, cut.value, std::max(settings.min_p, 0.0f));
  return {pick(values, n, settings), kept};
}

Draw Sampler::draw(const float* logits, Index n, const Rules& rules) {
  if (!rules.adjusts() && !rules.bans()) return choose(logits, n, rules.settings());
  float* own = copy(logits, n);
  rules.adjust(own);
  rules.ban(own);
  return choose(own, n, rules.settings());
}

}  // namespace bigru
