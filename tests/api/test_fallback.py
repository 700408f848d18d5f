"""Rows that the plan cannot take go through the user's own code, with that code's results."""

import collections
import contextlib
import copy
import pickle
import warnings

import pytest
import torch
from api import models
from api.models import BOS, CHAT, ODD_SOURCE, ODD_TOKEN, close, expected, in_pieces, padded, rows_of

import bigru_rt

SOURCES = [*models.SOURCES[:2], [5, ODD_SOURCE, 6], *models.SOURCES[2:]]
SETTINGS = {**CHAT, "seed": 1, "logit_bias": {ODD_TOKEN: 2.0}, "max_new_tokens": 14, "stop": [[9, 9]]}
pytestmark = pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")


@contextlib.contextmanager
def heard():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield said


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    """They are expected here."""


@pytest.fixture(
    params=[(models.Moody, "auto"), (models.Moody, "torch"), (models.Counting, "auto")],
    ids=["guarded", "guarded-torch", "unrecorded"],
)
def fickle(request):
    return models.shared(*request.param)


def test_the_settings_make_some_rows_fail_midway_and_others_not():
    said = expected(models.lively(models.Moody), SOURCES, **SETTINGS)
    firsts = {row.index(ODD_TOKEN) if ODD_TOKEN in row[:-1] else None for row in said}
    assert None in firsts and len(firsts) > 2


def test_generate_stream_and_pieces(fickle):
    model, runtime = fickle
    wanted = expected(model, SOURCES, prompt=[7], **SETTINGS)
    out = runtime.generate(SOURCES, prompt=[7], logprobs=True, **SETTINGS)
    assert out.tokens.tolist() == padded(wanted)
    close(out.logprobs, torch.as_tensor(runtime.score(SOURCES, prompt=[7], targets=wanted)))
    assert models.streamed(runtime.stream(SOURCES, prompt=[7], **SETTINGS)) == padded(wanted)
    state, settings = runtime.prefill(SOURCES), {k: v for k, v in SETTINGS.items() if k != "max_new_tokens"}
    state.feed([BOS, 7])
    assert in_pieces(state, [3, 1, 6, 4], **settings) == wanted


def test_a_stop_sequence_may_span_the_move(fickle):
    model, runtime = fickle
    said = next(row for row in expected(model, SOURCES, **SETTINGS) if ODD_TOKEN in row[:-2])
    settings = {**SETTINGS, "stop": [said[said.index(ODD_TOKEN) :][:2]]}
    wanted = padded(expected(model, SOURCES, **settings))
    assert models.streamed(runtime.stream(SOURCES, **settings)) == wanted


def test_step_feed_fork_and_score(fickle):
    model, runtime = fickle
    fed = [[4, 5, ODD_TOKEN, 6, 7], [4, 5, 6, 7, 8], [9] * 5, [ODD_TOKEN, 4, 4, 4, ODD_TOKEN]]
    wanted = torch.stack([models.scores_after(model, s, tokens) for s, tokens in zip(SOURCES, fed)])
    state, columns = runtime.prefill(SOURCES[:4]), torch.tensor(fed).T
    for t, column in enumerate(columns[:4]):
        close(state.step(column), wanted[:, t])
    order = [3, 1, 0, 3]
    close(state.fork(order).step(columns[4, order]), wanted[order, 4])
    close(state.step(columns[4]), wanted[:, 4])
    scored = runtime.score(SOURCES[:4], targets=fed)
    for line, source, tokens in zip(scored, SOURCES, fed):
        close(line, models.scores_after(model, source, [BOS, *tokens]).log_softmax(-1)[range(5), tokens])


def test_beams_and_samples(fickle):
    model, runtime = fickle
    bias = {ODD_TOKEN: 4.0}
    out = runtime.generate(SOURCES[:3], num_beams=3, n_best=3, max_new_tokens=4, logit_bias=bias)
    wanted = [said for s in SOURCES[:3] for _, said in models.beams_of(model, s, 3, 4, logit_bias=bias)]
    assert rows_of(out) == wanted and any(ODD_TOKEN in said[:-1] for said in wanted)
    samples = runtime.generate(SOURCES[1:3], num_samples=2, **SETTINGS)
    assert rows_of(samples) == expected(model, [SOURCES[k] for k in (1, 1, 2, 2)], **SETTINGS)


def test_a_saved_state_can_fall_back_before_and_after(fickle, tmp_path):
    model, runtime = fickle
    state, settings = runtime.prefill(SOURCES), {**SETTINGS, "max_new_tokens": 4}
    before = rows_of(state.generate(**settings))
    state.save(tmp_path / "state")
    after = rows_of(runtime.restore(tmp_path / "state").generate(**settings | {"max_new_tokens": 10}))
    assert [a + b for a, b in zip(before, after)] == expected(model, SOURCES, **SETTINGS)


def test_bad_input_is_still_an_error_that_names_its_row(fickle):
    runtime = fickle[1]
    with pytest.raises(ValueError, match="row 1 of source"):
        runtime.generate([[4], [ODD_SOURCE, 99]])
    with pytest.raises(ValueError, match="token id 99 in row 1"):
        runtime.generate([[4], [ODD_SOURCE]], prompt=[[4], [99]])
    with pytest.raises(ValueError, match="row 1 are all -inf"):
        bans = dict.fromkeys(range(models.VOCAB), -torch.inf)
        list(runtime.stream([[4], [ODD_SOURCE]], logit_bias=[None, bans]))


@pytest.mark.parametrize("kind", [models.Translator, models.Moody, models.Counting])
def test_training_reaches_the_runtime_only_through_refresh(kind):
    model = models.lively(kind).train()
    original, attributes = copy.deepcopy(model), set(vars(model))
    runtime = models.compiled(model)
    state, runtime.limits.max_beams = runtime.prefill(SOURCES), 7
    model.out.weight.data.neg_()
    model.cell.weight_hh.data.mul_(0.5)
    old, new = (expected(each, SOURCES, **SETTINGS) for each in (original, model))
    assert rows_of(runtime.generate(SOURCES, **SETTINGS)) == old != new
    assert rows_of(pickle.loads(pickle.dumps(runtime)).generate(SOURCES, **SETTINGS)) == old
    assert model.training and set(vars(model)) == attributes
    runtime.refresh()
    assert rows_of(runtime.generate(SOURCES, **SETTINGS)) == new and runtime.limits.max_beams == 7
    assert rows_of(state.generate(**SETTINGS)) == old


def test_each_cause_is_warned_of_once_at_the_callers_line():
    with heard() as said:
        runtime = models.compiled(models.lively(models.Moody))
        runtime.generate(models.SOURCES, logit_bias={ODD_TOKEN: -99})
        assert not said and "Fallbacks: none" in runtime.explain()
        for _ in range(3):
            runtime.generate([[ODD_SOURCE]] * 2, logit_bias={ODD_TOKEN: -99})
    (warning,) = said
    assert warning.category is bigru_rt.FallbackWarning and warning.filename == __file__
    assert "models.py" in str(warning.message) and "models.py" in runtime.explain().split("Fallbacks:")[1]


def test_a_model_that_cannot_be_recorded_warns_once_and_cannot_be_saved(tmp_path):
    with heard() as said:
        runtime = models.compiled(models.lively(models.Counting))
        runtime.generate(SOURCES, max_new_tokens=2)
    assert len(said) == 1 and "steps" in str(said[0].message) and "own PyTorch code" in runtime.explain()
    with pytest.raises(ValueError, match=r"cannot be saved.*steps"):
        runtime.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_strict_and_loaded_models_raise_instead(backend, tmp_path):
    with pytest.raises(bigru_rt.StrictError, match="cannot be recorded"):
        models.compiled(models.lively(models.Counting), strict=True, backend=backend)
    model = models.lively(models.Moody)
    strict = models.compiled(model, strict=True, backend=backend)
    strict.save(tmp_path / "model")
    loaded = bigru_rt.load(tmp_path / "model", backend=backend, device="cpu")
    for runtime, why in ((strict, "strict=True"), (loaded, "a loaded model does not have the code")):
        for call in (
            lambda r: r.generate([[4], [ODD_SOURCE]], max_new_tokens=1),
            lambda r: list(r.stream([[4], [4]], prompt=[[4], [ODD_TOKEN]])),
            lambda r: r.prefill([[4], [4]]).step([4, ODD_TOKEN]),
        ):
            with pytest.raises(bigru_rt.StrictError, match=rf"row 1 \(source \[1\]\) needs .*, but {why}"):
                call(runtime)
        calm = {"logit_bias": {ODD_TOKEN: -99}}
        assert rows_of(runtime.generate(models.SOURCES, **calm)) == expected(model, models.SOURCES, **calm)


class Slotted:
    __slots__ = ("inner",)


class Hoarding(models.Translator):
    """Changes its state in place: a deque on `self`, and an object without a `__dict__`."""

    def __init__(self):
        super().__init__()
        self.recent = collections.deque(maxlen=2)

    def start(self, source):
        state = Slotted()
        state.inner = super().start(source * 0 if (source == ODD_SOURCE).any() else source)
        self.recent.extend([torch.zeros(1, models.VOCAB)] * 2)
        return state

    def step(self, token, state):
        scores, state.inner = super().step(token, state.inner)
        self.recent.append(scores)
        return scores - self.recent[0], state


def test_rows_and_beams_share_no_container():
    model = models.lively(Hoarding)
    runtime, sources = models.compiled(model), [[ODD_SOURCE], [4, 5], [ODD_SOURCE, 6, 7]]
    wanted = [said for source in sources for _, said in models.beams_of(model, source, 3, 4)]
    assert rows_of(runtime.generate(sources, num_beams=3, n_best=3, max_new_tokens=4)) == wanted
    assert not model.recent


def test_a_guard_in_the_users_own_loop():
    model = models.lively(models.Moody)
    runtime = bigru_rt.accelerate(model.translate, example=(models.EXAMPLE,), eos_id=models.EOS, device="cpu")
    wanted = padded(expected(model, SOURCES, **SETTINGS))
    assert runtime.generate(SOURCES, **SETTINGS).tokens.tolist() == wanted
    assert models.streamed(runtime.stream(SOURCES, **SETTINGS)) == wanted
