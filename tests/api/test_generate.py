"""`generate`, `stream` and `score`, against the model itself."""

import itertools

import numpy as np
import pytest
import torch
from api import models
from api.models import BATCH, BOS, CHAT, EOS, SOURCES, VOCAB, close, decoded, expected, padded, rows_of

import bigru_rt

SETTINGS = [
    {},
    {"max_new_tokens": 1},
    {"repetition_penalty": 1.7, "presence_penalty": 0.4, "frequency_penalty": 0.3},
    {"logit_bias": {EOS: 1.5, 5: -np.inf, 9: 0.7}},
    {"logit_bias": {EOS: 50}, "min_new_tokens": 4},
    {"eos_id": [4, 7, 11, 20]},
    {"eos_id": [], "temperature": 1.5, "seed": 2**64 - 1},
    {**CHAT, "seed": 3},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_generate_and_stream_give_the_models_tokens(translator, settings):
    model, runtime = translator
    wanted, out = expected(model, SOURCES, **settings), runtime.generate(SOURCES, **settings)
    assert out.tokens.tolist() == padded(wanted) == models.streamed(runtime.stream(SOURCES, **settings))
    assert out.lengths.tolist() == [*map(len, wanted)]
    ends = settings.get("eos_id", [EOS])
    assert out.finish_reasons == ["eos" if row[-1] in ends else "length" for row in wanted]
    assert out.logprobs is out.attention is out.scores is None


def test_a_stop_sequence_ends_its_row_and_is_kept(translator):
    model, runtime = translator
    free = expected(model, SOURCES, **CHAT, seed=1, eos_id=[])
    settings = {**CHAT, "seed": 1, "eos_id": [], "stop": [free[0][3:6], free[2][:1]], "min_new_tokens": 2}
    out = runtime.generate(SOURCES, **settings)
    assert rows_of(out) == expected(model, SOURCES, **settings)
    assert out.finish_reasons[0] == "stop" and out.lengths[0] <= 6 and out.lengths[2] > 2


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (BATCH, torch.Tensor),
        (BATCH.int(), torch.Tensor),
        (BATCH.T.contiguous().T, torch.Tensor),
        (list(BATCH), torch.Tensor),
        (BATCH.numpy(), np.ndarray),
        (BATCH.numpy().astype(np.uint8), np.ndarray),
        (BATCH.numpy().astype(">i2"), np.ndarray),
        (BATCH.tolist(), np.ndarray),
        (tuple(map(tuple, BATCH.tolist())), np.ndarray),
    ],
)
def test_torch_in_gives_torch_out(translator, source, kind):
    model, runtime = translator
    out = runtime.generate(source, logprobs=True, attention=True, max_new_tokens=5)
    assert rows_of(out) == expected(model, BATCH, max_new_tokens=5)
    results = [out.tokens, out.lengths, out.logprobs, out.attention[0], next(runtime.stream(source))]
    results += [runtime.score(source, targets=[4]), runtime.prefill(source).generate().tokens]
    assert all(type(result) is kind for result in results)
    assert str(out.tokens.dtype).endswith("int64") and str(out.logprobs.dtype).endswith("float32")


@pytest.mark.parametrize("nothing", [[], BATCH[:0], BATCH[:0].numpy()])
def test_zero_rows_give_an_empty_result(translator, nothing):
    runtime = translator[1]
    for settings in ({}, {**CHAT, "seed": []}, {"num_beams": 2}, {"num_samples": 2}, {"prompt": [4]}):
        out = runtime.generate(nothing, logprobs=True, **settings)
        assert out.tokens.shape == out.logprobs.shape == (0, 0) and out.finish_reasons == []
    assert list(runtime.stream(nothing)) == []
    assert runtime.score(nothing, targets=nothing).shape[0] == 0
    state = runtime.prefill(nothing)
    state.feed(nothing)
    assert state.step([]).shape == (0, VOCAB) and state.fork([]).generate(**CHAT).tokens.shape == (0, 0)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"logprobs": True, "attention": True}])
def test_zero_new_tokens_give_an_empty_result(translator, settings):
    runtime = translator[1]
    out = runtime.generate(BATCH, max_new_tokens=0, **settings)
    assert (out.tokens.shape, out.lengths.tolist(), out.finish_reasons) == ((3, 0), [0] * 3, ["length"] * 3)
    assert list(runtime.stream(BATCH, max_new_tokens=0)) == []


def test_bos_is_fed_before_a_prompt_and_only_the_prompt_is_penalised(language):
    model, runtime = language
    prompts, settings = [[5, 9, 9, 4], [], [7]], {"repetition_penalty": 3.0, "logit_bias": {BOS: 1.0}}
    wanted = [decoded(model, None, prompt, **settings) for prompt in prompts]
    assert rows_of(runtime.generate(prompt=prompts, **settings)) == wanted
    assert models.streamed(runtime.stream(prompt=prompts, **settings)) == padded(wanted)
    assert rows_of(runtime.generate(**settings)) == [wanted[1]]
    one = runtime.generate(prompt=torch.tensor(prompts[0]), **settings).tokens
    assert isinstance(one, torch.Tensor) and one.tolist() == wanted[:1]


def test_one_prompt_serves_every_source(translator):
    model, runtime = translator
    assert rows_of(runtime.generate(SOURCES, prompt=[6, 7])) == expected(model, SOURCES, prompt=[6, 7])


def test_without_bos_the_prompt_comes_first(backend):
    model = models.lively(models.Language)
    runtime = models.compiled(model, bos_id=None, backend=backend)
    assert rows_of(runtime.generate(prompt=[[BOS, 8]])) == [decoded(model, None, [8])]
    for call in (runtime.generate, runtime.prefill().generate, lambda: runtime.generate(prompt=[[4], []])):
        with pytest.raises(ValueError, match="no bos_id"):
            call()


def test_a_stream_is_not_reached_by_later_changes_to_its_arguments(backend):
    runtime = models.compiled(models.lively(models.Translator), bos_id=None, backend=backend)
    source, prompt = BATCH.clone(), torch.tensor([[BOS, 8]] * 3)
    wanted, steps = runtime.generate(source, prompt=prompt), runtime.stream(source, prompt=prompt)
    source[:], prompt[:] = 7, 9
    assert models.streamed(steps) == wanted.tokens.tolist()


def test_each_setting_may_have_a_value_for_each_row(translator):
    model, runtime = translator
    rows = [
        {"temperature": 0, "top_k": 0, "max_new_tokens": 9, "seed": None, "logit_bias": {4: 2.0}},
        {"temperature": 1.3, "top_k": 4, "max_new_tokens": 0, "seed": 5, "logit_bias": None},
        {"temperature": 0.8, "top_k": 99, "max_new_tokens": 14, "seed": 6, "logit_bias": {EOS: -9}},
    ]
    listed = {name: [row[name] for row in rows] for name in rows[0]}
    listed |= {"top_k": torch.tensor(listed["top_k"]), "temperature": np.array(listed["temperature"])}
    wanted = [decoded(model, source, **row) for source, row in zip(BATCH, rows)]
    assert rows_of(runtime.generate(BATCH, **listed)) == wanted
    assert models.streamed(runtime.stream(BATCH, **listed)) == padded(wanted)


@pytest.mark.parametrize("filter_", [{"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.05}])
def test_a_filter_alone_samples_at_temperature_one(translator, filter_):
    runtime = translator[1]
    drawn = rows_of(runtime.generate(BATCH, seed=0, **filter_))
    assert drawn == rows_of(runtime.generate(BATCH, seed=0, temperature=1, **filter_))
    assert drawn != rows_of(runtime.generate(BATCH))


def test_a_missing_seed_comes_from_torch(translator):
    def twice():
        torch.manual_seed(7)
        return [rows_of(translator[1].generate(BATCH, temperature=2)) for _ in range(2)]

    first, second = twice()
    assert first != second and twice() == [first, second]
    before = torch.get_rng_state()
    translator[1].generate(BATCH)
    assert torch.equal(before, torch.get_rng_state())


def test_a_batch_of_many_chunks_keeps_each_rows_stream_and_settings(translator):
    model, runtime = translator
    sources, budgets = SOURCES * 120, [3 + k % 4 for k in range(600)]
    got = rows_of(runtime.generate(sources, max_new_tokens=budgets, prompt=sources, seed=4, **CHAT))
    for k in (0, 255, 256, 511, 599):
        assert got[k] == decoded(model, sources[k], sources[k], k, budgets[k], seed=4, **CHAT)


def test_logprobs_and_attention_are_the_models_own(translator):
    model, runtime = translator
    out = runtime.generate(SOURCES, logprobs=True, attention=True, seed=1, logit_bias={EOS: 1}, **CHAT)
    for k, (source, said) in enumerate(zip(SOURCES, rows_of(out))):
        lines = models.scores_after(model, source, [BOS, *said[:-1]]).log_softmax(-1)
        close(out.logprobs[k, : len(said)], lines[range(len(said)), said])
        assert not out.logprobs[k, len(said) :].any()
        state, weights = model.start(torch.tensor([source])), []
        for token in [BOS, *said[:-1]]:
            weights.append(model.attend(*state).flatten())
            state = model.step(torch.tensor([token]), state)[1]
        close(out.attention[k], torch.stack(weights))


def test_several_samples_are_those_of_repeated_sources(translator):
    model, runtime = translator
    repeated = [source for source in SOURCES[:2] for _ in range(3)]
    settings = {**CHAT, "max_new_tokens": 8}
    got = runtime.generate(SOURCES[:2], num_samples=3, seed=9, **settings)
    assert rows_of(got) == expected(model, repeated, seed=9, **settings)
    listed = runtime.generate(SOURCES[:2], num_samples=3, seed=[8, 9], **settings)
    assert rows_of(listed)[3:] == expected(model, repeated[3:], seed=9, **settings)
    many = runtime.generate(SOURCES[:2], num_samples=300, seed=9, **settings)
    assert rows_of(many)[599] == decoded(model, SOURCES[1], stream=599, seed=9, **settings)


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 2.0, "min_new_tokens": 2}], ids=str)
def test_beam_search_is_the_textbooks(translator, penalty, settings):
    model, runtime = translator
    settings = {**settings, "logit_bias": {EOS: 2.0}, "length_penalty": penalty}
    out = runtime.generate(SOURCES[:2], num_beams=4, n_best=3, max_new_tokens=5, logprobs=True, **settings)
    wanted = [each for source in SOURCES[:2] for each in models.beams_of(model, source, 4, 5, **settings)[:3]]
    assert rows_of(out) == [said for _, said in wanted]
    close(out.scores, torch.tensor([score for score, _ in wanted]))
    assert out.finish_reasons == ["eos" if said[-1] == EOS else "length" for _, said in wanted]
    forced = runtime.score([s for s in SOURCES[:2] for _ in range(3)], targets=rows_of(out))
    close(out.logprobs, torch.as_tensor(forced))


def test_a_wide_enough_beam_finds_the_best_of_all_outputs(translator):
    model, runtime = translator
    allowed = [EOS, 5, 9, 14]
    bans = {token: -np.inf for token in range(VOCAB) if token not in allowed}

    def total(said):
        lines = models.scores_after(model, SOURCES[0], [BOS, *said[:-1]])[:, allowed].log_softmax(-1)
        return sum(line[allowed.index(token)] for line, token in zip(lines, said)) / len(said)

    every = [[*head, EOS] for n in range(3) for head in itertools.product(allowed[1:], repeat=n)]
    every += map(list, itertools.product(allowed[1:], repeat=3))
    out = runtime.generate(SOURCES[:1], num_beams=50, n_best=50, max_new_tokens=3, logit_bias=bans)
    assert rows_of(out) == sorted(every, key=total, reverse=True) + [[]] * 10
    assert np.isneginf(out.scores[40:]).all()


def test_score_is_teacher_forced(translator):
    model, runtime = translator
    targets, prompts = [[4, 9, EOS], [], [7], [8, 8, 8, 5, 1], [0]], [[3], [4], [], [5, 6], [7]]
    got = runtime.score(SOURCES, targets=targets, prompt=prompts)
    assert got.shape == (5, 5) and got.dtype == np.float32
    for line, source, prompt, target in zip(got, SOURCES, prompts, targets):
        lines = models.scores_after(model, source, [BOS, *prompt, *target]).log_softmax(-1)[len(prompt) :]
        close(line[: len(target)], lines[range(len(target)), target])
        assert not line[len(target) :].any()


def test_a_language_model_scores_as_many_rows_as_it_has_targets(language):
    model, runtime = language
    got = runtime.score(targets=BATCH)
    assert isinstance(got, torch.Tensor)
    for line, target in zip(got, BATCH.tolist()):
        close(line, models.scores_after(model, None, [BOS, *target]).log_softmax(-1)[range(4), target])


def test_probabilities_and_a_pad_id_of_ones_own(backend):
    model = models.lively(models.Translator)

    def step(token, state):
        scores, state = model.step(token, state)
        return scores.softmax(-1), state

    options = {"bos_id": BOS, "eos_id": [EOS, 5], "pad_id": -100, "backend": backend, "device": "cpu"}
    runtime = bigru_rt.compile(model.start, step, example=models.EXAMPLE, scores="probabilities", **options)
    out = runtime.generate(SOURCES, temperature=2, seed=0)
    assert rows_of(out) == expected(model, SOURCES, temperature=2, seed=0, eos_id=[EOS, 5])
    assert (out.tokens == -100).sum() == out.tokens.size - out.lengths.sum() > 0
    close(runtime.prefill(BATCH).step(BOS).sum(-1), torch.ones(3))


def test_accelerate_gives_the_tokens_of_the_models_own_loop(backend):
    model = models.lively(models.Translator)
    runtime = bigru_rt.accelerate(model.translate, example=(models.EXAMPLE,), backend=backend, device="cpu")
    assert torch.equal(runtime.generate(BATCH, max_new_tokens=12).tokens, model.translate(BATCH))
    for words in ("fused GRU step", "Bahdanau", "Verified", "own loop", "Fallbacks: none"):
        assert words in runtime.explain()


def test_sample_alone():
    logits = torch.tensor([[0.0, 3.0, 2.9], [1.0, 0.0, 0.5]], requires_grad=True)
    assert bigru_rt.sample(logits, temperature=0).tolist() == [1, 0]
    assert bigru_rt.sample(list(logits), temperature=0, logit_bias={2: 1}).tolist() == [2, 2]
    assert bigru_rt.sample(logits.bfloat16(), top_k=1, presence_penalty=1, history=[[1], []]).tolist() == [
        2,
        0,
    ]
    assert isinstance(bigru_rt.sample([[0, 1]]), np.ndarray) and bigru_rt.sample(logits[:0]).shape == (0,)
    flat = np.zeros((2, 1000))
    first, second = bigru_rt.sample(flat, seed=[5, 5])
    assert first == second == bigru_rt.sample(flat, seed=5)[0] != bigru_rt.sample(flat, seed=5)[1]
    assert first != bigru_rt.sample(flat, seed=[5, 5], history=[0])[0]
