"""C gives the bits that Python gives."""

import concurrent.futures
import gc

import numpy as np
import pytest
from api import models
from api.models import CHAT, SOURCES, rows_of
from c import samples
from c.library import PRONOUNCER, Failure, Model, copied, ffi, lib

import bigru_rt
import bigru_rt.models

ROWS = [(source,) for source in SOURCES]
IN_C = {"prompt": "prompts", "eos_id": "eos_ids", "stop": "stops", "bad_words_ids": "bad_words"}
EARLY = {"never": lib.BIGRU_EARLY_NEVER, False: lib.BIGRU_EARLY_HEURISTIC, True: lib.BIGRU_EARLY_WHEN_FULL}
SETTINGS = [
    {},
    {"max_new_tokens": 5, "min_new_tokens": 4, "attention": True},
    {"max_new_tokens": 0},
    {"seed": 2**63 - 5, **CHAT},
    {"seed": 3, "top_k": 4},
    {"seed": 3, "min_p": 0.1, "presence_penalty": 0.7},
    {"seed": 4, "temperature": 2.0, "num_samples": 3, "prompt": [[4], [], [5, 6], [7], [8, 9, 3]]},
    {"seed": 4, "temperature": 2.0, "num_samples": 150, "max_new_tokens": 3},
    {"no_repeat_ngram_size": 2, "eos_id": [], "prompt": [[9, 9]]},
    {"logit_bias": {2: -np.inf, 7: 1.5}, "eos_id": [7, 11]},
    {"seed": 1, "temperature": 3.0, "stop": [[5], [6], [7, 7]], "bad_words_ids": [[2], [4], [8, 9]]},
    {"num_beams": 4, "n_best": 3, "length_penalty": 0.6, "repetition_penalty": 1.2},
    {"num_beams": 3, "early_stopping": True, "prompt": [[4], [], [5, 6], [7], [8]]},
    {"num_beams": 3, "early_stopping": False, "logit_bias": {2: 2.0}},
    {"num_beams": 70, "n_best": 70, "max_new_tokens": 1},
]


def in_c(settings):
    return {IN_C.get(k, k): EARLY[v] if k == "early_stopping" else v for k, v in settings.items()}


def assert_same(sequences, generation):
    assert [each.tokens for each in sequences] == rows_of(generation)
    assert [each.finish for each in sequences] == generation.finish_reasons
    for k, each in enumerate(sequences):
        if each.tokens:
            assert each.logprobs.tobytes() == generation.logprobs[k, : len(each.tokens)].tobytes()
        if generation.attention is not None:
            assert np.array_equal(each.attention, generation.attention[k])
        if generation.scores is not None:
            assert each.score == generation.scores[k]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(settings))
def test_each_setting(translator, settings):
    runtime, settings = models.shared(models.Translator)[1], settings | {"logprobs": True}
    assert_same(translator.generate(ROWS, **in_c(settings)), runtime.generate(SOURCES, **settings))


def test_tokens_are_the_models_own(translator):
    wanted = models.expected(models.shared(models.Translator)[0], SOURCES, seed=1, **CHAT)
    assert [each.tokens for each in translator.generate(ROWS, seed=1, **CHAT)] == wanted
    assert translator.generate([]) == []


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("threads", [1, 2])
def test_many_rows_of_a_real_model(precision, threads):
    options, rng = {"precision": precision, "threads": threads}, np.random.default_rng(0)
    words = [rng.integers(4, 29, rng.integers(1, 9)).tolist() for _ in range(140)]
    settings = {"seed": 5, "top_k": 5, "logprobs": True, "max_new_tokens": 6}
    wanted = bigru_rt.models.pronouncer(**options).generate(words, **settings)
    # If a change to the optimiser fails this, rewrite the file's program with `bigru-rt convert`.
    assert_same(Model(PRONOUNCER, **options).generate([(x,) for x in words], **settings), wanted)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_model_without_inputs_and_with_a_screened_vocabulary(both, precision):
    compiled = models.compiled(models.lively(models.Language, 40_000), precision=precision)
    model, runtime = both(compiled)
    assert ffi.string(model.info.precision).decode() == precision
    for settings in ({"top_k": 5, "seed": 1}, {"logprobs": True}):
        wanted = runtime.generate(prompt=[[4, 5], [39_999]], **settings)
        found = model.generate([(), ()], prompts=[[4, 5], [39_999]], **settings)
        assert [each.tokens for each in found] == rows_of(wanted)
    assert_same(found, wanted)


def test_scores(translator):
    targets, prompts = [[4, 5, 2], [7], [], [9, 9, 9, 9], [3, 2]], [[5], [], [6], [7, 8], []]
    for given in (None, prompts):
        wanted = models.shared(models.Translator)[1].score(SOURCES, targets=targets, prompt=given)
        lines = [line[: len(row)] for line, row in zip(wanted, targets)]
        assert translator.score(ROWS, targets, given).tobytes() == np.concatenate(lines).tobytes()


def test_states(translator):
    ours, theirs = translator.prefill(ROWS), models.shared(models.Translator)[1].prefill(SOURCES)
    settings = {"seed": 7, "max_new_tokens": 4, "logprobs": True, **CHAT}
    assert_same(ours.generate(**settings), theirs.generate(**settings))
    for state in (ours, theirs):
        state.feed([[4, 5], [], [6], [7], [8]])
    for tokens in ([4, 5, 6, 7, 8], [3] * 5):
        assert ours.step(tokens).tobytes() == theirs.step(tokens).tobytes()
    for rows in ([4, 0, 0], []):
        assert_same(ours.fork(rows).generate(**settings), theirs.fork(rows).generate(**settings))
    assert_same(ours.fork().generate(**settings), theirs.fork().generate(**settings))
    assert_same(ours.generate(**settings), theirs.generate(**settings))
    assert ours.step([5] * 5).tobytes() == theirs.step([5] * 5).tobytes()


def test_rows_take_their_own_branches(both):
    model, runtime = both(samples.branching())
    assert "further plan" in runtime.explain()
    sources = [[4 + k % 9] * length for k, length in enumerate([3, 50, 41, 40, 2, 60] * 25)]
    rows, common = [(source,) for source in sources], {"logprobs": True, "max_new_tokens": 4}
    for settings in ({"seed": 1, "top_k": 5, "num_samples": 2}, {"num_beams": 2}):
        settings |= common
        assert_same(model.generate(rows, **settings), runtime.generate(sources, **settings))
    targets = [[5, 6]] * len(rows)
    assert model.score(rows, targets).tobytes() == runtime.score(sources, targets=targets).tobytes()
    ours, theirs = model.prefill(rows).fork([5, 0, 1, 2, 3]), runtime.prefill(sources).fork([5, 0, 1, 2, 3])
    assert ours.step([1, 4, 5, 6, 7]).tobytes() == theirs.step([1, 4, 5, 6, 7]).tobytes()
    assert_same(ours.generate(seed=2, top_k=5, **common), theirs.generate(seed=2, top_k=5, **common))
    with pytest.raises(Failure, match="row 2: index 99"):
        model.generate([*rows[:2], ([99] * 50,)])


def test_a_state_outlives_its_model_and_survives_failures(translator_file):
    state = Model(translator_file).prefill(ROWS[:2])
    gc.collect()
    state.feed([[1, 4], [1]])
    before = [each.tokens for each in state.fork().generate()]
    for fails, message in [
        (lambda: state.feed([[4], [5, 99]]), r"INVALID_ARGUMENT: row 1: index 99 is outside \[0, 23\)"),
        (lambda: state.step([4, -1]), "INVALID_ARGUMENT: tokens: token -1"),
        (lambda: state.generate(on_token=lambda *_: 1), "CANCELLED"),
        (lambda: state.generate(num_beams=2), "takes no prompts, num_beams"),
        (lambda: state.fork([2]), "no such row"),
    ]:
        with pytest.raises(Failure, match=message):
            fails()
    assert [each.tokens for each in state.generate()] == before


def test_tokens_are_reported_as_they_are_drawn(translator):
    rows, heard = ROWS * 30, []

    def on_token(_, sequence, token):
        heard.append((sequence, token))
        return 0

    found = translator.generate(rows, on_token=on_token, num_samples=2, temperature=1, max_new_tokens=4)
    assert [[token for k, token in heard if k == row] for row in range(300)] == [x.tokens for x in found]
    assert [sequence for sequence, _ in heard[:3]] == [0, 1, 2]


@pytest.mark.parametrize(("name", "beams"), [("on_token", 1), ("should_cancel", 1), ("should_cancel", 3)])
def test_a_callback_cancels(translator, name, beams):
    calls = []

    def third_time(*_):
        calls.append(1)
        return len(calls) == 3

    with pytest.raises(Failure, match="BIGRU_CANCELLED"):
        translator.generate(ROWS[:1], max_new_tokens=10**9, eos_ids=[], num_beams=beams, **{name: third_time})
    assert len(calls) == 3


@pytest.mark.parametrize("beams", [1, 3])
def test_a_callback_changes_the_logits(translator, beams):
    def allowed(row, tokens):
        return [token for token in range(models.VOCAB) if (token + row + int(tokens[-1])) % 3]

    def process(_, row, so_far, logits):
        for token in {*range(models.VOCAB)} - {*allowed(row, copied(so_far.ids, np.int64, so_far.length))}:
            logits[token] = -np.inf
        return 0

    settings = {"num_beams": beams, "logprobs": True, "max_new_tokens": 6}
    wanted = models.shared(models.Translator)[1].generate(
        SOURCES, prefix_allowed_tokens_fn=allowed, **settings
    )
    assert_same(translator.generate(ROWS, process_logits=process, **settings), wanted)


def test_text():
    model, runtime = Model(PRONOUNCER), bigru_rt.models.pronouncer()
    row = ([model.token(bytes([letter])) for letter in b"hello"],)
    for stop in ([], ["1 L"]):
        (found,) = model.generate([row], stop_strings=stop)
        text = b"".join(model.text(token, k == 0) for k, token in enumerate(found.tokens))
        assert [text.decode()] == runtime.generate("hello", stop=stop).text
    assert (text, found.finish) == (b"HH EH1 L", "stop")
    with pytest.raises(Failure, match="no token is spelt 'he'"):
        model.token(b"he")
    with pytest.raises(Failure, match="outside the vocabulary"):
        model.text(model.info.vocabulary)


def test_threads_share_a_model(translator_file):
    model = Model(translator_file, threads=2)

    def work(seed):
        with pytest.raises(Failure, match=f"not -{seed + 1}$"):  # each has its own last error
            model.generate(ROWS, top_k=-seed - 1)
        return [each.tokens for each in model.generate(ROWS * 8, seed=seed, **CHAT)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [*pool.map(work, range(24))] == [*map(work, range(24))]
