#include <cmath>

#include "capi/decoding.h"

namespace bigru::capi {
namespace {

// Each source is encoded once, however many samples it gives.
void sample_each(Executor& executor, Decoding& decoding, Part& sources, Index samples) {
  const Index total = sources.rows() * samples;
  for (Index first = 0; first < total; first += kChunkRows) {
    std::vector<Index> rows;
    for (Index i = first; i < std::min(first + kChunkRows, total); ++i) rows.push_back(i / samples);
    Session copies(sources.session, rows);
    decoding.decode(executor, copies);
  }
}

bigru_generation* generate_rows(const Model& model, Batch batch, const bigru_settings& settings) {
  Decoding decoding(model, settings, batch.rows);
  require(model.info().bos_id >= 0 || settings.prompt_count, "the model has no bos_id, so it needs a prompt");
  const Index at_once = std::max<Index>(kChunkRows / (settings.num_samples * settings.num_beams), 1);
  for_each_part(model, batch, at_once, decoding, [&](Executor& executor, Part& part) {
    if (settings.num_beams > 1) {
      decoding.search(executor, part.session);
    } else if (settings.num_samples > 1) {
      sample_each(executor, decoding, part, settings.num_samples);
    } else {
      decoding.decode(executor, part.session);
    }
  });
  return decoding.release();
}

// Appends the log-probabilities of the session's rows.
void score_rows(const Model& model, Executor& executor, Session& session, const bigru_tokens* prompts,
                std::span<const bigru_tokens> targets, std::vector<float>& logprobs) {
  const Index bos_id = model.info().bos_id;
  const Ragged<Index> wanted =
      read_tokens(targets.data(), targets.size(), "targets", model.info().vocabulary);
  const Ragged<Index> opening = read_tokens(prompts, prompts ? targets.size() : 0, "prompts");
  for (Index i = 0; i < wanted.rows(); ++i) {
    History& history = session.sequences()[i].history;
    require(bos_id >= 0 || !opening.row(i).empty(), "the model has no bos_id, so each row needs a prompt");
    if (bos_id >= 0) history.add_prompt({&bos_id, 1}, bos_id);
    history.add_prompt(opening.row(i), bos_id);
  }
  session.feed(executor, 1);
  for (Index i = 0; i < wanted.rows(); ++i) {
    const std::span<const Index> row = wanted.row(i);
    if (!row.empty()) session.sequences()[i].history.add_prompt(row.first(row.size() - 1), bos_id);
  }
  const std::size_t done = logprobs.size();
  logprobs.resize(done + wanted.data.size());
  session.score(executor, wanted, logprobs.data() + done);
}

}  // namespace
}  // namespace bigru::capi

using namespace bigru;
using namespace bigru::capi;

bigru_status bigru_generate(const bigru_model* handle, const bigru_tensor* inputs, size_t rows,
                            const bigru_settings* settings, bigru_generation** generation) {
  return guarded([&] {
    const Model& model = *model_of(handle, BIGRU_DECODER);
    bigru_generation*& result = given(generation, "generation");
    const bigru_settings chosen = read_settings(settings);
    result = generate_rows(model, Inputs(model, inputs, rows, chosen.seed).batch(), chosen);
  });
}

size_t bigru_generation_count(const bigru_generation* generation) {
  return generation ? generation->sequences.size() : 0;
}

const bigru_sequence* bigru_generation_get(const bigru_generation* generation, size_t index) {
  return index < bigru_generation_count(generation) ? &generation->sequences[index] : nullptr;
}

void bigru_generation_free(bigru_generation* generation) { delete generation; }

bigru_status bigru_score(const bigru_model* handle, const bigru_tensor* inputs, size_t rows,
                         const bigru_tokens* prompts, const bigru_tokens* targets,
                         const bigru_call_options* options, float* logprobs) {
  return guarded([&] {
    const Model& model = *model_of(handle, BIGRU_DECODER);
    Call call(options);
    const Inputs checked(model, inputs, rows, call.seed());
    const std::span all = given(targets, rows, "targets");
    std::vector<float> found;
    for_each_part(model, checked.batch(), kChunkRows, call, [&](Executor& executor, Part& part) {
      const bigru_tokens* opening = prompts ? prompts + part.first : nullptr;
      score_rows(model, executor, part.session, opening, all.subspan(part.first, part.rows()), found);
      check_faults(part.session, part.first);
    });
    require(std::ranges::none_of(found, [](float x) { return std::isnan(x); }), "the logits hold NaN");
    std::ranges::copy(found, given(logprobs, found.size(), "logprobs").begin());
  });
}
