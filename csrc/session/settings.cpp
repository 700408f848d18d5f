#include "session/settings.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

namespace bigru {
namespace {

// Larger counts mean the same as this one, to which a position can still be added.
constexpr double kLargestCount = 0x1p62;

template <auto Field>
void store_count(Settings& settings, double value) {
  settings.*Field = static_cast<Index>(std::min(value, kLargestCount));
}

template <auto Field>
void store_float(Settings& settings, double value) {
  settings.*Field = static_cast<float>(value);
}

void store_top_p(Settings& settings, double value) { settings.top_p = value; }

// However small, a temperature must not round to zero, which means greedy.
void store_temperature(Settings& settings, double value) {
  settings.temperature = value > 0 ? std::max(static_cast<float>(value), FLT_MIN) : 0;
}

constexpr SettingSpec kSpecs[] = {
    {"max_new_tokens", true, 0, INFINITY, "0 or more", store_count<&Settings::max_new_tokens>},
    {"min_new_tokens", true, 0, INFINITY, "0 or more", store_count<&Settings::min_new_tokens>},
    {"top_k", true, 0, INFINITY, "0 or more", store_count<&Settings::top_k>},
    {"no_repeat_ngram_size", true, 0, INFINITY, "0 or more", store_count<&Settings::no_repeat_ngram_size>},
    {"temperature", false, 0, FLT_MAX, "finite and 0 or more", store_temperature},
    {"top_p", false, DBL_TRUE_MIN, 1, "above 0 and at most 1", store_top_p},
    {"min_p", false, 0, 1, "between 0 and 1", store_float<&Settings::min_p>},
    {"repetition_penalty", false, FLT_MIN, FLT_MAX, "finite and above 0",
     store_float<&Settings::repetition_penalty>},
    {"presence_penalty", false, -FLT_MAX, FLT_MAX, "finite", store_float<&Settings::presence_penalty>},
    {"frequency_penalty", false, -FLT_MAX, FLT_MAX, "finite", store_float<&Settings::frequency_penalty>},
};

}  // namespace

bool Settings::greedy() const { return std::bit_cast<std::uint32_t>(temperature) << 1 == 0; }

void Settings::default_temperature(bool always_samples) {
  if (temperature != kUnsetTemperature) return;
  const bool is_filtered = top_k > 0 || top_p < 1 || min_p > 0;
  temperature = is_filtered || always_samples ? 1 : 0;
}

bool SettingSpec::set(Settings& settings, double value) const {
  if (!(value >= lowest && value <= highest)) return false;
  store(settings, value);
  return true;
}

const SettingSpec* find_setting(std::string_view name) {
  const SettingSpec* found = std::ranges::find(kSpecs, name, &SettingSpec::name);
  return found == std::end(kSpecs) ? nullptr : found;
}

}  // namespace bigru
