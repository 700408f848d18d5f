"""A state that is stepped, fed, forked, saved and taken further."""

import copy
import pickle

import numpy as np
import pytest
import torch
from api import models
from api.models import BATCH, BOS, CHAT, EOS, SOURCES, close, decoded, expected, in_pieces, rows_of


def test_step_returns_the_models_scores(translator):
    model, runtime = translator
    state, fed = runtime.prefill(SOURCES), np.random.default_rng(0).integers(models.VOCAB, size=(5, 6))
    got = np.stack([state.step(column) for column in fed.T], 1)
    for lines, source, tokens in zip(got, SOURCES, fed.tolist()):
        close(lines, models.scores_after(model, source, tokens))


def test_feed_implies_no_bos_and_takes_ragged_rows(translator):
    model, runtime = translator
    state, fed = runtime.prefill(BATCH), [[4, 5, 6], [], [7]]
    state.feed(fed)
    state.feed([8, 9])
    for line, source, tokens in zip(state.step(torch.full((3, 1), 10)), BATCH, fed):
        close(line, models.scores_after(model, source, [*tokens, 8, 9, 10])[-1])


def test_feeding_or_stepping_bos_and_a_prompt_is_generate_with_that_prompt(translator):
    model, runtime = translator
    fed, stepped, prompt = runtime.prefill(SOURCES), runtime.prefill(SOURCES), [5, 9, 5]
    fed.feed([BOS, *prompt])
    for token in (BOS, *prompt):
        stepped.step(token)
    settings = {**CHAT, "seed": 0, "logit_bias": {BOS: 2}}
    wanted = expected(model, SOURCES, prompt=prompt, **settings)
    assert rows_of(fed.generate(**settings)) == rows_of(stepped.generate(**settings)) == wanted


@pytest.mark.parametrize("sizes", [[1] * 20, [7, 0, 2, 11]])
@pytest.mark.parametrize("more", [{}, {"logit_bias": {EOS: 4}, "min_new_tokens": 8}, {"eos_id": []}], ids=str)
def test_pieces_equal_at_once(translator, sizes, more):
    model, runtime = translator
    settings = {**CHAT, "presence_penalty": 0.3, "seed": 2, **more}
    settings["stop"] = [expected(model, SOURCES, **{**settings, "eos_id": []})[1][6:10]]
    state = runtime.prefill(SOURCES)
    assert in_pieces(state, sizes, **settings) == expected(model, SOURCES, max_new_tokens=20, **settings)
    whole = runtime.generate(SOURCES, max_new_tokens=20, **settings)
    assert state.generate(max_new_tokens=0).finish_reasons == whole.finish_reasons


def test_an_ended_row_goes_on_once_it_is_fed(translator):
    model, runtime = translator
    state, eager = runtime.prefill(SOURCES[:2]), {"logit_bias": {EOS: 99}}
    first = rows_of(state.generate(min_new_tokens=2, **eager))
    assert rows_of(state.generate()) == [[], []]
    state.feed([[6], []])
    out = state.generate(min_new_tokens=3, **eager)
    assert rows_of(out) == [decoded(model, SOURCES[0], [*first[0], 6], min_new_tokens=3, **eager), []]
    assert out.finish_reasons == ["eos", "eos"]


def test_step_after_generate_sees_the_last_token_drawn(translator):
    model, runtime = translator
    state = runtime.prefill(BATCH)
    said = rows_of(state.generate(max_new_tokens=[3, 0, 1], eos_id=[]))
    for line, source, tokens in zip(state.step(7), BATCH, said):
        close(line, models.scores_after(model, source, [*([BOS, *tokens] if tokens else []), 7])[-1])


@pytest.mark.parametrize("fork", [lambda state: state.fork(), copy.copy, copy.deepcopy])
def test_a_fork_is_independent(translator, fork):
    state, settings = translator[1].prefill(BATCH), {**CHAT, "seed": 1}
    state.generate(max_new_tokens=3, **settings)
    one, other = fork(state), fork(state)
    one.feed([9, 9])
    wanted = rows_of(state.generate(**settings))
    assert rows_of(other.generate(**settings)) == wanted != rows_of(one.generate(**settings))


def test_a_fork_can_pick_and_repeat_rows(translator):
    model, runtime = translator
    state = runtime.prefill(SOURCES)
    state.feed([[BOS, 4 + k] for k in range(5)])
    forked = state.fork([3, 0, 3])
    assert len(forked) == 3
    assert rows_of(forked.generate()) == [decoded(model, SOURCES[k], [4 + k]) for k in (3, 0, 3)]
    with pytest.raises(ValueError, match="row 2 of token"):
        forked.step([4, 4, 99])


def test_the_first_tokens_decide_a_language_models_rows(language):
    model, runtime = language
    state = runtime.prefill()
    state.feed(torch.tensor([[BOS, 4], [BOS, 9]]))
    out = state.generate()
    assert isinstance(out.tokens, torch.Tensor)
    assert rows_of(out) == [decoded(model, None, [token]) for token in (4, 9)]
    close(runtime.prefill().step([4, 5, 6])[2], models.scores_after(model, None, [6])[0])
    assert len(runtime.prefill(rows=4).generate().tokens) == 4
    with pytest.raises(ValueError, match=r"shape \[1\]"):
        runtime.prefill(rows=1).step([4, 5])


def test_a_call_that_raises_leaves_the_state_as_it_was(translator):
    model, runtime = translator
    source = BATCH.clone()
    state = runtime.prefill(source)
    source[:] = 0
    state.feed([BOS, 5])
    bans = [None, None, dict.fromkeys(range(models.VOCAB), -np.inf)]
    for call in (
        lambda: state.step([4, 4, 99]),
        lambda: state.feed([[4], [4, 99], []]),
        lambda: state.generate(logit_bias=bans),
    ):
        with pytest.raises(ValueError, match="row"):
            call()
    assert rows_of(state.generate()) == expected(model, BATCH, prompt=[5])


@pytest.mark.parametrize("budgets", [0, 4, [0, 4, 1, 9, 0]])
def test_a_saved_state_goes_on_on_any_backend(translator, budgets, tmp_path):
    model, runtime = translator
    settings = {**CHAT, "seed": 5, "logit_bias": {EOS: 1}}
    state = runtime.prefill(SOURCES)
    before = rows_of(state.generate(max_new_tokens=budgets, **settings))
    state.save(tmp_path / "state")
    runtime.restore(tmp_path / "state").fork(range(5)).save(tmp_path / "state")
    rest = [12 - len(row) for row in before]
    for other in ("auto", "torch"):
        restored = models.shared(models.Translator, other)[1].restore(tmp_path / "state")
        after = rows_of(restored.generate(max_new_tokens=rest, **settings))
        assert [a + b for a, b in zip(before, after)] == expected(
            model, SOURCES, max_new_tokens=12, **settings
        )


@pytest.mark.parametrize("rows", [0, 2])
def test_a_language_models_state_is_saved(language, rows, tmp_path):
    runtime = language[1]
    state = runtime.prefill(rows=rows)
    state.feed(torch.tensor([BOS, 4, 5]))
    state.save(tmp_path / "state")
    assert torch.equal(runtime.restore(tmp_path / "state").generate().tokens, state.generate().tokens)


def test_a_state_file_is_for_its_own_weights(translator, tmp_path):
    state = translator[1].prefill(BATCH)
    state.save(tmp_path / "state")
    with pytest.raises(ValueError, match="another model, or of other weights"):
        models.compiled(models.lively(models.Translator, seed=1)).restore(tmp_path / "state")
    with pytest.raises(TypeError, match=r"state\.save"):
        pickle.dumps(state)
