// The sampler against one that sorts.
#include "cpu/sampler.h"

#include <cmath>
#include <numeric>

#include "selftest/selftest.h"

namespace bigru::selftest {
namespace {

Draw draw_by_sorting(const Floats& logits, const Settings& settings) {
  std::vector<Index> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater{}, [&](Index id) { return logits[id]; });
  const double best = logits[ids[0]];
  const auto add = [&](double sum, Index id) {
    return sum + std::exp((logits[id] - best) / settings.temperature);
  };
  const auto count_to = [&](double share) {
    const double goal = share * std::accumulate(ids.begin(), ids.end(), 0.0, add);
    std::size_t count = 0;
    for (double sum = 0; sum < goal;) sum = add(sum, ids[count++]);
    return count;
  };
  if (settings.top_k) ids.resize(std::min(settings.top_k, std::ssize(ids)));
  if (settings.top_p < 1) ids.resize(count_to(settings.top_p * (1 - 1e-9)));
  std::ranges::sort(ids);
  const auto words = philox({0, 0, 0, 0}, {static_cast<std::uint32_t>(settings.seed), 0});
  const Index kept = std::ssize(ids);
  return {ids.at(count_to((words[0] + words[1] * 0x1p-32) * 0x1p-32) - 1), kept};
}

}  // namespace

void test_sampler(const Kernels& kernels) {
  check(philox({~0u, ~0u, ~0u, ~0u}, {~0u, ~0u}) ==
            std::array{0x408f276du, 0x41c83b0eu, 0xa20bc7c6u, 0x6d5451fdu},
        "Philox's published answer");
  std::uint64_t seed = 0;
  for (Index n : {1, 5, 67, 1501}) {
    Sampler sampler;
    sampler.reserve(kernels, n);
    Floats smooth = noise(n, 4), tied = smooth;
    for (float& logit : tied) logit = std::round(logit);
    for (Index top_k : {0, 1, 40}) {
      for (double top_p : {0.5, 0.9, 1.0}) {
        Request request;
        request.settings = {{.seed = ++seed, .top_k = top_k, .top_p = top_p, .temperature = 0.7f}};
        Rules rules;
        rules.reset(request, 0, n, {});
        for (Floats logits : {smooth, tied}) {
          const Draw got = sampler.draw(logits.data(), n, rules),
                     wanted = draw_by_sorting(logits, rules.settings());
          check(got.token == wanted.token && got.kept == wanted.kept,
                "the draw of seed " + std::to_string(seed));
          logits.back() = NAN;
          check(sampler.draw(logits.data(), n, rules).cause == Cause::Nan, "a NaN among the logits");
        }
      }
    }
  }
}

}  // namespace bigru::selftest
