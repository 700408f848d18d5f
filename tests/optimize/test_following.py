"""An optimized function uses the model as it is now, and leaves it as the function would."""

import copy
import gc
import importlib.util
import io
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from optimize.comparing import assert_same, pytorch_products
from torch import nn

import bigru_rt
from bigru_rt._capture.self_state import _Calls

SCALE = 1.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gru, self.drop, self.out = nn.GRU(4, 8, batch_first=True), nn.Dropout(0.5), nn.Linear(8, 5)
        self.gain, self.banned, self._offsets = 2.0, {3}, np.zeros(5, np.float32)
        self.eval()

    def forward(self, x):
        scores = self.out(self.drop(self.gru(x)[0])) * self.gain * SCALE + torch.from_numpy(self._offsets)
        return scores.index_fill(2, torch.tensor(sorted(self.banned)), 0)

    def labels(self, x):
        return self(x).argmax(2)


class Decorated(Model):
    @bigru_rt.optimize
    def labels(self, x):
        """The best label at each position."""
        return self(x).argmax(2)


@pytest.fixture(autouse=True)
def quiet(without_the_clock):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error", bigru_rt.FallbackWarning)
        yield


def signal(rows=2, length=6):
    return torch.randn(rows, length, 4)


def train(model):
    with torch.enable_grad():
        model(signal()).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def average(model):
    for weight in model.parameters():
        weight.data.mul_(0.9).add_(0.1)


CHANGES = {
    "an optimiser's step": train,
    "load_state_dict": lambda model: model.load_state_dict({k: -x for k, x in model.state_dict().items()}),
    "weight averaging": average,
    "new data": lambda model: setattr(model.out.weight, "data", torch.randn(5, 8)),
    "a new layer": lambda model: setattr(model, "out", nn.Linear(8, 5)),
    "an attribute": lambda model: setattr(model, "gain", 3.0),
    "a set": lambda model: model.banned.add(1),
    "an array": lambda model: model._offsets.fill(2),
    "a hook": lambda model: model.out.register_forward_hook(lambda layer, given, result: -result),
    "a round trip through half": lambda model: model.half().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_uses_what_is_there_now(change):
    model, x = Model(), signal()
    fast = bigru_rt.optimize(model)
    before = fast(x)
    CHANGES[change](model)
    torch.testing.assert_close(fast(x), model(x), atol=2e-6, rtol=1e-5)
    assert not torch.equal(fast(x), before)
    assert pytorch_products(lambda: fast(x)) == 0


def test_a_global_is_followed(monkeypatch):
    model, x = Model(), signal()
    fast = bigru_rt.optimize(model)
    fast(x)
    monkeypatch.setitem(globals(), "SCALE", -1.0)
    assert_same(fast(x), model(x))


def test_refresh_takes_a_change_that_the_check_cannot_see():
    model, x = Model(), signal()
    fast = bigru_rt.optimize(model)
    fast(x)
    model.gru.weight_hh_l0.data[0, 1] += 5
    fast.refresh()
    assert_same(fast(x), model(x))


def test_float64_runs_in_the_function():
    model, x = Model(), signal()
    fast = bigru_rt.optimize(model)
    fast(x)
    model.double()
    with pytest.warns(bigru_rt.FallbackWarning, match="float64"):
        assert torch.equal(fast(x.double()), model(x.double()))


def test_a_model_that_changes_at_every_call_is_not_compiled_each_time():
    model, x = Model(), signal()
    fast = bigru_rt.optimize(model.labels)
    for _ in range(12):
        average(model)
        assert_same(fast(x), model.labels(x))
    assert "Nothing is compiled" in fast.explain()
    for _ in range(100):
        fast(x)
    assert pytorch_products(lambda: fast(x)) == 0


def test_grad_mode_matters_only_to_a_result_that_requires_grad():
    model, x = Model(), signal()
    labels, scores = bigru_rt.optimize(model.labels), bigru_rt.optimize(model)
    with torch.enable_grad():
        assert_same(labels(x), model.labels(x))
        assert pytorch_products(lambda: labels(x)) == 0
        with pytest.warns(bigru_rt.FallbackWarning, match=r"torch.no_grad\(\)") as told:
            for _ in range(3):
                scores(x).sum().backward()
        assert len(told) == 1 and model.out.weight.grad is not None
        model.requires_grad_(False)
        assert not scores(x).requires_grad
        assert scores(x.requires_grad_()).requires_grad


def test_a_flag_may_decide_whether_the_result_requires_grad():
    model = Model()

    def run(x, task):
        return model(x).sum() if task in ("loss", "fit") else str(model.labels(x).tolist())

    fast, x = bigru_rt.optimize(run), signal()
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        assert fast(x, "labels") == run(x, "labels")
        assert fast(x, "loss").requires_grad


def test_gradients_that_are_kept_aside_still_flow():
    model, kept = Model(), []

    def act(x):
        scores = model(x)
        kept.append(scores.log_softmax(2).sum())
        return scores.argmax().item()

    with torch.enable_grad(), pytest.warns(bigru_rt.FallbackWarning, match="gradients"):
        bigru_rt.optimize(act)(signal())
        (loss,) = kept
        loss.backward()
    assert model.out.weight.grad is not None


def test_training_mode_runs_the_function_only_where_it_matters():
    model, x = Model().train(), signal()
    fast = bigru_rt.optimize(model)
    with pytest.warns(bigru_rt.FallbackWarning, match=r"Dropout.*eval\(\)"):
        torch.manual_seed(3)
        got = fast(x)
    torch.manual_seed(3)
    assert torch.equal(got, model(x))

    def predict(x):
        model.eval()
        labels = model.labels(x)
        model.train()
        return labels

    fast = bigru_rt.optimize(predict)
    assert_same(fast(x), predict(x))
    assert pytorch_products(lambda: fast(x)) == 0 and model.drop.training


class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.state, self.calls, self.seconds = nn.LSTM(4, 8, batch_first=True), None, 0, 0.0
        self.register_buffer("peak", torch.zeros(8))

    def forward(self, x, tick=0.0):
        y, self.state = self.lstm(x, self.state)
        self.calls += 1
        if tick:
            self.seconds += tick
        self.peak.copy_(torch.maximum(self.peak, y.amax((0, 1))))
        return y / self.calls + self.peak


def test_state_on_self_is_read_and_written_once_a_call():
    ours, theirs = Meter(), Meter()
    fast, peak = bigru_rt.optimize(ours), ours.peak
    for turn in range(8):
        x = signal(2, 3 + turn)
        assert_same(fast(x), theirs(x))
        assert_same((ours.state, ours.calls, ours.peak), (theirs.state, theirs.calls, theirs.peak))
        if turn == 4:
            ours.state = theirs.state = None
    assert ours.peak is peak
    assert pytorch_products(lambda: fast(x)) == 0


def test_a_python_float_on_self_keeps_its_precision():
    ours, theirs = Meter(), Meter()
    fast = bigru_rt.optimize(ours)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(20):
            assert_same(fast(x := signal(), 0.1), theirs(x, 0.1))
    assert ours.seconds == theirs.seconds


def test_other_effects_happen_once_a_call(capsys):
    model, log = Model(), []

    def labels(x):
        log.append(len(x))
        print("called")
        return model.labels(x)

    fast = bigru_rt.optimize(labels)
    with pytest.warns(bigru_rt.FallbackWarning, match="print"):
        fast(signal(2))
    capsys.readouterr()
    for rows in (3, 4):
        assert_same(fast(x := signal(rows)), model.labels(x))
    assert log == [2, 3, 4] and capsys.readouterr().out == "called\n" * 2
    assert pytorch_products(lambda: fast(x)) == 0


def test_a_part_reads_the_state_that_another_part_wrote():
    class Reader(Model):
        def begin(self, x):
            self.memory = self.gru(x)[0]

        def look(self, position):
            return self.out(self.memory[:, position]).argmax(1)

        def read(self, x):
            self.history.append(len(x))
            self.begin(x)
            return [f"{self.look(k).tolist()}" for k in range(2)]

    ours, theirs = Reader(), Reader()
    ours.history, theirs.history, fast = [], [], bigru_rt.optimize(ours.read)
    with pytest.warns(bigru_rt.FallbackWarning, match="it changes Reader.history"):
        for rows in (2, 3, 4, 2, 5, 3, 2, 2):
            assert fast(x := signal(rows, rows + 3)) == theirs.read(x)
    assert ours.history == theirs.history
    assert pytorch_products(lambda: fast(x)) == 0


@pytest.mark.skipif(not importlib.util.find_spec("silero_vad"), reason="needs silero-vad's weights")
def test_the_whole_silero_model_keeps_its_state():
    file = Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.jit"
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = torch.jit.load(file), torch.jit.load(file)
    fast, time = bigru_rt.optimize(ours, strict=True), torch.arange(512 * 12) / 16000
    sound = (1100 * time).sin() * (19 * time).sin() / 2 + torch.randn_like(time) / 50
    for model in (ours, fast):
        for chunk in sound.view(-1, 512):
            assert_same(fast(chunk, 16000), theirs(chunk, 16000))
        assert_same(ours._state, theirs._state)
        model.reset_states()
        theirs.reset_states()


def test_a_scripted_model_is_followed():
    with warnings.catch_warnings(action="ignore"):
        model = torch.jit.script(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))
    fast, x = bigru_rt.optimize(model), signal()
    last = getattr(model, "2")
    for change in (average, lambda _: setattr(last, "bias", nn.Parameter(torch.ones(2))), average):
        change(model)
        assert_same(fast(x), model(x))


def test_arguments_are_changed_as_the_function_changes_them():
    model = Model()

    def score(x, out, seen):
        x.clamp_(-1, 1)
        out += model(x).sum(1)
        seen.append(out.sum(0))

    fast = bigru_rt.optimize(score, strict=True)
    for rows in (2, 3):
        ours = signal(rows) * 3, torch.ones(rows, 5), []
        theirs = copy.deepcopy(ours)
        assert fast(*ours) is score(*theirs)
        assert_same(ours, theirs)


def test_a_write_through_data_reaches_the_end_of_an_argument():
    model = Model()

    def score(x):
        x.data[-1, -1] = 0
        return model(x)

    ours = signal(2, 30)
    theirs = ours.clone()
    assert_same(bigru_rt.optimize(score, strict=True)(ours), score(theirs))
    assert torch.equal(ours, theirs)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def with_method():
    model = Model()
    model.labels = bigru_rt.optimize(model.labels)
    return model


def with_forward():
    model = Model()
    model.forward = bigru_rt.optimize(model.forward)
    return model


def with_layer():
    model = Model()
    model.gru = bigru_rt.optimize(model.gru)
    return model


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize(
    "make", [with_method, with_forward, with_layer, Decorated, lambda: bigru_rt.optimize(Model())]
)
def test_a_model_that_holds_it_is_copied_pickled_and_trained(make, clone):
    model, plain, x = make(), Model(), signal()
    assert_same(model.labels(x), plain.labels(x))
    assert list(model.state_dict()) == list(plain.state_dict())
    other = clone(model)
    with warnings.catch_warnings(action="ignore"):
        for each in (other, plain):
            torch.manual_seed(1)
            train(each)
    assert_same(other(x), plain(x))
    assert_same(other.labels(x), plain.labels(x))
    assert_same(model.labels(x), Model().labels(x))


def test_what_the_garbage_collector_calls_is_no_effect_of_the_function():
    def on_collection(phase, info):
        time.perf_counter()

    model, x, thresholds = Model().requires_grad_(False), signal(), gc.get_threshold()
    gc.callbacks.append(on_collection)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        result = bigru_rt.optimize(model, strict=True)(x)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(on_collection)
    assert_same(result, model(x))


def test_an_effect_is_seen_whenever_the_garbage_collector_runs():
    thresholds = gc.get_threshold()
    try:
        for allocations in range(1, 100):
            gc.collect(0)
            gc.set_threshold(allocations, 10**6, 10**6)
            calls = _Calls()
            with calls.watching([]):
                time.perf_counter()
            assert calls.effects == ["it calls perf_counter()"]
    finally:
        gc.set_threshold(*thresholds)
