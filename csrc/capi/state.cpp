#include <numeric>

#include "capi/decoding.h"

using namespace bigru;
using namespace bigru::capi;

// Calls work on copies and then replace these, so one that fails changes nothing.
struct bigru_state {
  std::shared_ptr<const Model> model;
  size_t rows;
  std::vector<Part> parts;       // each row's last token waits: drawing the next takes its scores
  std::vector<Part> ahead = {};  // the parts after that token, if they are known

  std::vector<Part> copy(const std::vector<Part>& original) const {
    std::vector<Index> all(rows);
    std::iota(all.begin(), all.end(), 0);
    return fork_rows(original, all);
  }

  // Goes on from `from` with a list of tokens for each row. `finish(executor, part)` feeds the last of each.
  template <class Finish>
  void advance(const std::vector<Part>& from, std::span<const bigru_tokens> lists, Finish finish) {
    Host host;
    std::vector<Part> fed = copy(from);
    for (Part& part : fed) {
      Executor executor(*part.engine, host);
      part.session.append(read_tokens(&lists[part.first], part.rows(), "tokens"), model->info().bos_id);
      part.session.feed(executor, 1);
    }
    std::vector<Part> finished = copy(fed);
    for (Part& part : finished) {
      Executor executor(*part.engine, host);
      finish(executor, part);
      check_faults(part.session, part.first);
    }
    parts = std::move(fed);
    ahead = std::move(finished);
  }
};

bigru_status bigru_state_new(const bigru_model* handle, const bigru_tensor* inputs, size_t rows,
                             const bigru_call_options* options, bigru_state** state) {
  return guarded([&] {
    const std::shared_ptr<const Model>& model = model_of(handle, BIGRU_DECODER);
    bigru_state*& result = given(state, "state");
    Call call(options);
    const Inputs checked(*model, inputs, rows, call.seed());
    Batch batch = checked.batch();
    result = new bigru_state{model, rows, start_rows(*model, batch, 0, batch.rows, call)};
  });
}

bigru_status bigru_state_fork(const bigru_state* handle, const size_t* rows, size_t count,
                              bigru_state** fork) {
  return guarded([&] {
    const bigru_state& state = given(handle, "state");
    bigru_state*& result = given(fork, "fork");
    if (rows) {
      result =
          new bigru_state{state.model, count, fork_rows(state.parts, std::vector<Index>(rows, rows + count))};
    } else {
      result = new bigru_state{state.model, state.rows, state.copy(state.parts)};
    }
  });
}

size_t bigru_state_rows(const bigru_state* state) { return state ? state->rows : 0; }

bigru_status bigru_state_feed(bigru_state* handle, const bigru_tokens* tokens) {
  return guarded([&] {
    bigru_state& state = given(handle, "state");
    // The last token is fed too, so that a bad id fails now.
    state.advance(state.parts, given(tokens, state.rows, "tokens"),
                  [](Executor& executor, Part& part) { part.session.feed(executor, 0); });
  });
}

bigru_status bigru_state_step(bigru_state* handle, const int64_t* tokens, float* scores) {
  return guarded([&] {
    bigru_state& state = given(handle, "state");
    const Index vocabulary = state.model->info().vocabulary;
    std::vector<float> found(state.rows * vocabulary);
    const std::span destination = given(scores, found.size(), "scores");
    std::vector<bigru_tokens> lists;
    for (const int64_t& token : given(tokens, state.rows, "tokens")) lists.push_back({&token, 1});
    state.advance(
        state.ahead.empty() ? state.parts : state.ahead, lists, [&](Executor& executor, Part& part) {
          part.session.scores(executor,
                              std::span(found).subspan(part.first * vocabulary, part.rows() * vocabulary));
        });
    std::ranges::copy(found, destination.begin());
  });
}

bigru_status bigru_state_generate(bigru_state* handle, const bigru_settings* given_settings,
                                  bigru_generation** generation) {
  return guarded([&] {
    bigru_state& state = given(handle, "state");
    bigru_generation*& result = given(generation, "generation");
    const bigru_settings settings = read_settings(given_settings);
    require(!settings.prompt_count && settings.num_beams == 1 && settings.num_samples == 1,
            "a state takes no prompts, num_beams or num_samples; feed it or fork it instead");
    Decoding decoding(*state.model, settings, static_cast<Index>(state.rows));
    std::vector<Part> parts = state.copy(state.parts);
    for (Part& part : parts) {
      Executor executor(*part.engine, decoding);
      decoding.decode(executor, part.session);
    }
    state.parts = std::move(parts);
    state.ahead.clear();
    result = decoding.release();
  });
}

void bigru_state_free(bigru_state* state) { delete state; }
