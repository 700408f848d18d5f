// One sequence's numeric settings, and the ranges that they must lie in.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "cpu/kernels/kernels.h"

namespace bigru {

// Laid out as SETTINGS in `bigru_rt/_backends/interface.py`, which defines each field.
struct Settings {
  enum Flags : std::uint32_t { CompoundRepetition = 1, TopKKeepsTies = 2, TopPMustExceed = 4 };
  static constexpr float kUnsetTemperature = -1;

  std::uint64_t seed = 0, stream = 0;
  Index position = 0, max_new_tokens = 32, min_new_tokens = 0, top_k = 0, no_repeat_ngram_size = 0;
  double top_p = 1;
  float min_p = 0, temperature = kUnsetTemperature;
  float repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  std::uint32_t flags = 0;

  // By its bits: a denormal temperature is not zero, though the kernels' arithmetic says so.
  bool greedy() const;
  bool penalises() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
  // An unset temperature becomes 1 beside a filter or if `always_samples`, and otherwise 0.
  void default_temperature(bool always_samples);
};

// A setting that a caller may give by its name.
struct SettingSpec {
  std::string_view name;
  bool is_integer;
  double lowest, highest;
  const char* range;  // in words
  void (*store)(Settings&, double);

  // Returns false, and stores nothing, if the value is out of range.
  bool set(Settings& settings, double value) const;
};

// Null for an unknown name.
const SettingSpec* find_setting(std::string_view name);

}  // namespace bigru
