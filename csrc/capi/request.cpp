#include "capi/request.h"

#include <cfloat>
#include <cmath>

#include "capi/options.h"

namespace bigru::capi {
namespace {

constexpr Index kMostBeams = 1 << 16, kMostSequences = Index{1} << 31;

bigru_settings default_settings() {
  const Settings native;
  bigru_settings settings{};
  settings.size = sizeof settings;
  settings.max_new_tokens = native.max_new_tokens;
  settings.temperature = native.temperature;
  settings.top_p = native.top_p;
  settings.repetition_penalty = native.repetition_penalty;
  settings.num_samples = settings.num_beams = settings.n_best = 1;
  settings.length_penalty = 1;
  return settings;
}

Settings numeric_settings(const bigru_settings& given) {
  Settings settings;
  const auto set = [&](const char* name, double value) {
    const SettingSpec& spec = *find_setting(name);
    if (!spec.set(settings, value))
      refuse(std::string(name) + " must be " + spec.range + ", not " + in_words(value));
  };
  set("max_new_tokens", given.max_new_tokens);
  set("min_new_tokens", given.min_new_tokens);
  set("top_k", given.top_k);
  set("top_p", given.top_p);
  set("min_p", given.min_p);
  set("repetition_penalty", given.repetition_penalty);
  set("presence_penalty", given.presence_penalty);
  set("frequency_penalty", given.frequency_penalty);
  set("no_repeat_ngram_size", given.no_repeat_ngram_size);
  if (given.temperature != Settings::kUnsetTemperature) set("temperature", given.temperature);
  settings.default_temperature(false);
  settings.seed = given.seed;
  return settings;
}

template <class Items>
void add_row(Ragged<Index>& lists, const Items& items) {
  if (lists.offsets.empty()) lists.offsets.push_back(0);
  lists.data.insert(lists.data.end(), items.begin(), items.end());
  lists.offsets.push_back(std::ssize(lists.data));
}

Ragged<Index> read_suffixes(const bigru_tokens* lists, std::size_t count, const char* name,
                            Index vocabulary) {
  Ragged<Index> suffixes = read_tokens(lists, count, name, vocabulary);
  for (const bigru_tokens& list : std::span(lists, count))
    if (list.length < 1 || list.length > History::kRecentTokens)
      refuse(std::string("each of ") + name + " must have 1 to 256 tokens");
  return suffixes;
}

void set_stops(const Model& model, const bigru_settings& settings, Request& request) {
  const Index vocabulary = model.info().vocabulary;
  const bigru_tokens* eos = settings.eos_ids ? settings.eos_ids : &model.info().eos_ids;
  request.eos = read_tokens(eos, 1, "eos_ids", vocabulary).data;
  request.stops = suffixes_of(read_suffixes(settings.stops, settings.stop_count, "stops", vocabulary));
  if (!settings.stop_string_count) return;
  request.spellings = model.spellings();
  Ragged<Index> texts;
  for (const char* stop : given(settings.stop_strings, settings.stop_string_count, "stop_strings")) {
    const std::size_t size = std::strlen(&given(stop, "a stop string"));
    require(size >= 1 && size <= History::kRecentTokens, "a stop string must have 1 to 256 bytes");
    add_row(texts, std::span(reinterpret_cast<const std::uint8_t*>(stop), size));
  }
  request.stop_texts = suffixes_of(texts);
}

void set_bias_and_bans(const bigru_settings& settings, Index vocabulary, Request& request) {
  for (const auto& [token, bias] : given(settings.logit_bias, settings.logit_bias_count, "logit_bias")) {
    require(std::abs(bias) <= FLT_MAX || std::isinf(bias), "each logit_bias must be a float32, and not NaN");
    request.bias.data.push_back({checked_token(token, vocabulary, "logit_bias"), bias});
  }
  if (settings.logit_bias_count) request.bias.offsets = {0, std::ssize(request.bias.data)};

  const Ragged<Index> words =
      read_suffixes(settings.bad_words, settings.bad_word_count, "bad_words", vocabulary);
  Ragged<Index> banned;
  for (Index i = 0; i < words.rows(); ++i) {
    const std::span<const Index> word = words.row(i);
    const bool is_eos = word.size() == 1 && std::ranges::count(request.eos, word[0]);
    if (!is_eos) add_row(banned, word);
  }
  request.bad_words = suffixes_of(banned, true);
}

void set_search(const bigru_settings& settings, Request& request) {
  require(settings.num_beams >= 1 && settings.num_beams <= kMostBeams, "num_beams must be from 1 to 65536");
  require(settings.n_best >= 1 && settings.n_best <= settings.num_beams,
          "n_best must be from 1 to num_beams");
  require(std::isfinite(settings.length_penalty), "length_penalty must be finite");
  require(at_most(settings.early_stopping, BIGRU_EARLY_WHEN_FULL),
          "early_stopping must be a BIGRU_EARLY_ value");
  const bool samples = settings.num_samples > 1 || !request.settings[0].greedy();
  require(settings.num_beams == 1 || !(samples || settings.attention || settings.on_token),
          "num_beams cannot be combined with sampling, num_samples, attention or on_token");
  request.beams = settings.num_beams;
  request.length_penalty = settings.length_penalty;
  request.early_stopping = static_cast<EarlyStopping>(settings.early_stopping);
}

void set_prompts(const bigru_settings& settings, Index rows, Request& request) {
  const Ragged<Index> prompts = read_tokens(settings.prompts, settings.prompt_count, "prompts");
  require(prompts.fits(rows), "prompt_count must be 0, 1 or the number of rows");
  const Index copies = prompts.rows() > 1 ? settings.num_samples : 1;
  for (Index i = 0; i < prompts.rows() * copies; ++i) add_row(request.prompt, prompts.row(i / copies));
}

}  // namespace

bigru_settings read_settings(const bigru_settings* settings) {
  return read_options(settings, default_settings(), "bigru_settings");
}

Request make_request(const Model& model, const bigru_settings& settings, Index rows) {
  require(settings.num_samples >= 1, "num_samples must be 1 or more");
  require(settings.num_samples <= kMostSequences / std::max<Index>(rows, 1), "num_samples is too large");
  Request request;
  request.settings = {numeric_settings(settings)};
  request.streams_count_up = true;
  request.bos_id = model.info().bos_id;
  request.logprobs = settings.logprobs;
  request.attention = settings.attention;
  set_prompts(settings, rows, request);
  set_stops(model, settings, request);
  set_bias_and_bans(settings, model.info().vocabulary, request);
  set_search(settings, request);
  for (const Engine& engine : model.engines())
    check_request(engine.program(), request, rows * settings.num_samples);
  return request;
}

}  // namespace bigru::capi

void bigru_settings_init(bigru_settings* settings, size_t size) {
  bigru::capi::init_options(settings, size, bigru::capi::default_settings());
}
