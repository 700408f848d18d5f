"""N-grams, bad words, the caller's functions, a bias as an array, and early stopping."""

import math

import numpy as np
import pytest
import torch
from api import models
from api.models import BATCH, BOS, CHAT, EOS, SOURCES, VOCAB, in_pieces, rows_of

import bigru_rt

WORDS = [[14], [4, 11], [BOS, 6], [EOS]]


def banning(size=0, words=()):
    """The two rules as a processor, by trying each token."""

    def process(ids, scores):
        for token in range(scores.shape[1]):
            said = [*ids[0].tolist(), token]
            grams = [said[k : k + size] for k in range(len(said) - size + 1)] if size else []
            if (grams and grams[-1] in grams[:-1]) or any(said[-len(x) :] == x for x in words if x != [EOS]):
                scores[0, token] = -math.inf
        return scores

    return process


@pytest.mark.parametrize("settings", [{}, {**CHAT, "seed": 1}, {"num_beams": 3, "n_best": 2}], ids=str)
def test_the_native_rules_equal_the_same_rules_as_a_processor(translator, settings):
    runtime, settings = translator[1], {"prompt": [4, 9, 4], "max_new_tokens": 10, **settings}
    ruled = rows_of(runtime.generate(SOURCES, no_repeat_ngram_size=2, bad_words_ids=WORDS, **settings))
    assert ruled == rows_of(
        runtime.generate(SOURCES, logits_processor=[banning(2), banning(0, WORDS)], **settings)
    )
    assert ruled != rows_of(runtime.generate(SOURCES, **settings))


@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "seed": 0}], ids=str)
def test_the_rules_are_exact_under_screening(settings):
    torch.manual_seed(0)
    embed, out = torch.nn.Embedding(2000, 80), torch.nn.Linear(80, 2000)

    def step(token, hidden):
        hidden = (embed(token % 5) + hidden / 9).tanh()
        return out(hidden), hidden

    runtime = bigru_rt.compile(lambda: torch.zeros(1, 80), step, example=(), bos_id=BOS, device="cpu")
    first = rows_of(runtime.generate(**settings))[0]
    rules = {"no_repeat_ngram_size": 2, "bad_words_ids": [first[:1], first[1:3]], **settings}
    rules["logit_bias"] = np.where(np.arange(2000) % 3, 0.1, -math.inf)
    engine = runtime._model.engine.placement.engine
    before = engine.draws()
    screened = rows_of(runtime.generate(**rules))
    assert engine.draws().screened == before.screened + 32
    assert screened == rows_of(runtime.generate(logprobs=True, **rules)) != [first]


@pytest.mark.parametrize(
    "settings", [{}, {"num_samples": 2, "top_k": 9}, {"num_beams": 2, "n_best": 2}], ids=str
)
def test_allowed_tokens_see_the_row_and_its_prefix(translator, settings):
    def allowed(row, ids):
        assert ids[:2].tolist() == [BOS, 7]
        return [EOS] if len(ids) == 5 else {3 + row % 9, 4 + row % 9}

    sources = SOURCES * 60  # more than one chunk
    results = rows_of(
        translator[1].generate(sources, prompt=[7], prefix_allowed_tokens_fn=allowed, **settings)
    )
    for k, said in enumerate(results):
        row = k * len(sources) // len(results)
        assert said[3:] == [EOS] and set(said[:3]) <= {3 + row % 9, 4 + row % 9}


def test_the_rules_follow_a_row_into_the_models_own_code():
    model, sources = models.lively(models.Moody), [*SOURCES, [models.ODD_SOURCE]]
    settings = {"logit_bias": {models.ODD_TOKEN: 3.0}, "max_new_tokens": 10, "eos_id": []}
    with pytest.warns(bigru_rt.FallbackWarning):
        steps = models.streamed(models.compiled(model).stream(sources, no_repeat_ngram_size=1, **settings))
    for source, said in zip(sources, steps):
        scores = models.scores_after(model, source, [BOS, *said])[:-1]
        scores[:, models.ODD_TOKEN] += 3
        for t, line in enumerate(scores):
            line[[BOS, *said[:t]]] = -math.inf
        assert said == scores.argmax(1).tolist()


def test_a_state_keeps_its_whole_history_only_for_a_rule(translator, tmp_path):
    runtime, rule = translator[1], {"no_repeat_ngram_size": 4, "eos_id": []}
    wanted = rows_of(runtime.generate(BATCH[:1], prompt=[5] * 300, max_new_tokens=12, **rule))
    state = runtime.prefill(BATCH[:1])
    state.feed([BOS] + [5] * 300)
    forgetful, first = state.fork(), in_pieces(state, [3, 4], **rule)
    state.save(tmp_path / "state")
    assert [first[0] + in_pieces(runtime.restore(tmp_path / "state"), [5], **rule)[0]] == wanted
    forgetful.generate(max_new_tokens=1)
    with pytest.raises(ValueError, match=r"has not kept all of its tokens.*no_repeat_ngram_size"):
        forgetful.generate(**rule)
    assert 14 not in rows_of(forgetful.generate(bad_words_ids=WORDS, logit_bias={14: 9}))[0]


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_a_bias_as_an_array_equals_a_dict(translator, form):
    runtime, bias = translator[1], np.random.default_rng(0).normal(size=(3, VOCAB)) * 3
    bias[:, 5:9] = -math.inf
    dicts, logits = [dict(enumerate(row)) for row in bias], torch.zeros(3, VOCAB)
    for array, mapping in ((bias, dicts), (bias[0], dicts[0])):
        for settings in ({**CHAT, "seed": 0}, {"num_beams": 2}):
            wanted = rows_of(runtime.generate(BATCH, logit_bias=mapping, **settings))
            assert rows_of(runtime.generate(BATCH, logit_bias=form(array), **settings)) == wanted
        drawn = (bigru_rt.sample(logits, logit_bias=x, seed=0) for x in (form(array), mapping))
        assert torch.equal(*drawn)


@pytest.mark.parametrize("early_stopping", [True, False])
def test_early_stopping_does_not_depend_on_the_budget(translator, early_stopping):
    def steps_taken(budget, early_stopping):
        lengths = []
        translator[1].generate(
            SOURCES[:2],
            **{"num_beams": 3, "logit_bias": {EOS: 9.0}, "min_new_tokens": 3, "max_new_tokens": budget},
            early_stopping=early_stopping,
            logits_processor=lambda ids, scores: lengths.append(ids.shape[1]) or scores,
        )
        return max(lengths)

    assert steps_taken(30, early_stopping) == steps_taken(300, early_stopping) < steps_taken(300, "never")


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"no_repeat_ngram_size": -1}, ValueError, "no_repeat_ngram_size must be 0 or more"),
        ({"bad_words_ids": [3, 4]}, ValueError, "bad_words_ids must be a list of sequences"),
        ({"bad_words_ids": "ab"}, TypeError, "bad_words_ids must be a list"),
        ({"bad_words_ids": [[VOCAB]]}, ValueError, "bad_words_ids holds the token id 23"),
        ({"prefix_allowed_tokens_fn": [3]}, TypeError, "prefix_allowed_tokens_fn must be callable"),
        ({"prefix_allowed_tokens_fn": lambda row, ids: []}, ValueError, "for row 0 is empty"),
        ({"prefix_allowed_tokens_fn": lambda row, ids: [99]}, ValueError, "for row 0 holds the token id 99"),
        ({"logits_processor": [None]}, TypeError, "logits_processor must be a function"),
        ({"logits_processor": lambda ids, x: None}, ValueError, r"shape \[1, 23\], not NoneType"),
        ({"logits_processor": lambda ids, x: x * math.nan}, ValueError, "row 0 hold NaN"),
        ({"logit_bias": np.zeros(5)}, ValueError, r"must have shape \[23\] or \[3, 23\], not \[5\]"),
        ({"logit_bias": np.zeros(VOCAB, bool)}, ValueError, "not bool"),
        ({"logit_bias": np.full(VOCAB, math.nan)}, ValueError, "logit_bias holds NaN"),
        ({"logit_bias": np.full(VOCAB, 1e300)}, ValueError, "too large for float32"),
        ({"early_stopping": 1}, ValueError, "early_stopping must be True, False or 'never'"),
    ],
)
@pytest.mark.parametrize("beams", [1, 2])
def test_a_bad_constraint(translator, settings, error, message, beams):
    with pytest.raises(error, match=message):
        translator[1].generate(BATCH, num_beams=beams, **settings)
