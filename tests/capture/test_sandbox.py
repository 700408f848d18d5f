"""The user's code runs on private copies, and changes to the original are noticed."""

import functools
import pickle
import sys
import threading
import types

import numpy as np
import pytest
import torch
from capture.reference import assert_close
from torch import nn

import bigru_rt
from bigru_rt._capture.sandbox import ModelSandbox, Snapshot, Survey

CPU = {"device": "cpu", "threads": 1}
X = torch.linspace(-1, 1, 24).view(1, 6, 4)
CALLS = 0
LOG = []


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gru = nn.GRU(4, 5, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


class Busy(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))
        self.by_module, self.seen = {self.gru: 2}, []

    @staticmethod
    def note():
        global CALLS
        CALLS += 1

    @torch.no_grad()
    def forward(self, x):
        self.note()
        LOG.append(x)
        self.total.data += 1
        self.seen.append(1)
        self.last = x
        return (
            super().forward(x) * self.by_module[self.gru] * (CALLS + len(LOG) + self.total + len(self.seen))
        )


def test_each_call_begins_from_the_same_state_and_touches_nothing():
    model = Busy()
    sandbox, expected = ModelSandbox(model), Base()(X).detach() * 8
    for _ in range(3):
        assert_close(sandbox.run(lambda copy: copy.functions[0](X)), expected)
    assert (CALLS, LOG, model.seen, model.total.item()) == (0, [], [], 0)
    assert not hasattr(model, "last") and model.training


def test_a_python_module_of_the_users_is_copied_too(monkeypatch):
    helpers = types.ModuleType("helpers")
    exec("count = 0\ndef bump():\n    global count\n    count += 1", vars(helpers))
    monkeypatch.setitem(sys.modules, "helpers", helpers)

    def model():
        helpers.bump()
        return helpers.count

    sandbox = ModelSandbox(model)
    assert [sandbox.run(lambda copy: copy.functions[0]()) for _ in range(2)] == [1, 1]
    assert helpers.count == 0


def test_a_pickle_holds_the_weights_that_were_taken():
    model = Busy()
    sandbox = ModelSandbox(model.forward)
    model.gru.weight_hh_l0.data.zero_()
    (forward,) = pickle.loads(sandbox.pickled(tuple))
    assert torch.equal(forward.__self__.gru.weight_hh_l0, Base().gru.weight_hh_l0)


def test_the_models_own_eval_is_called():
    class Merging(Base):
        scale = 1

        def train(self, mode=True):
            self.scale = 1 if mode else 3
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) * self.scale

    model = Merging()
    assert_close(bigru_rt.compile_forward(model, example=X, strict=True, **CPU)(X), Base()(X).detach() * 3)
    assert model.scale == 1


def test_a_layer_left_in_training_mode_is_named():
    model = nn.Sequential(Base(), nn.Dropout()).eval()
    model[1].train()
    with pytest.warns(UserWarning, match=r"1 \(Dropout\) was left in training mode"):
        assert "Caution" in bigru_rt.compile_forward(model, example=X, **CPU).explain()


def test_state_that_a_call_leaves_for_the_next_is_named():
    class Meter(Base):
        hidden = None

        def forward(self, x):
            self.scratch, self.hidden = self.gru(x, self.hidden)
            return self.scratch

    with pytest.warns(UserWarning, match="keeps state in Meter.scratch, Meter.hidden"):
        bigru_rt.compile_forward(Meter(), example=X, **CPU)


def test_the_model_can_be_used_while_it_is_compiled():
    model, started, resume = Base().train(), threading.Event(), threading.Event()
    weight = model.gru.weight_hh_l0

    def paused(x):
        started.set()
        resume.wait()
        return model(x)

    thread = threading.Thread(target=functools.partial(bigru_rt.compile_forward, paused, example=X, **CPU))
    thread.start()
    started.wait()
    untouched = model.training and model.gru.weight_hh_l0 is weight and "len" not in globals()
    resume.set()
    thread.join()
    assert untouched


def test_an_interrupt_leaves_the_sandbox_usable():
    def model(x, interrupt):
        LOG.append(1)
        if interrupt:
            raise KeyboardInterrupt
        return len(LOG)

    sandbox = ModelSandbox(model)
    with pytest.raises(KeyboardInterrupt):
        sandbox.run(lambda copy: copy.functions[0](X, True))
    assert sandbox.run(lambda copy: copy.functions[0](X, False)) == 1


def test_tf32_is_off_while_recording_and_on_again_afterwards():
    class Spy(Base):
        def forward(self, x):
            assert not torch.backends.cudnn.allow_tf32
            assert torch.backends.cudnn.conv.fp32_precision != "tf32"
            return super().forward(x)

    bigru_rt.compile_forward(Spy(), example=X, strict=True, **CPU)
    assert torch.backends.cudnn.allow_tf32


class Configured(Base):
    limit = 3

    def __init__(self):
        super().__init__()
        self._banned, self._table, self.config = {1}, np.zeros(4), types.SimpleNamespace(scale=1, other=0)

    def forward(self, x):
        return super().forward(x) * self.config.scale * self.limit


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model._banned.add(2),
        lambda model: model._table.fill(1),
        lambda model: setattr(model.config, "scale", 2),
        lambda model: setattr(model, "limit", 4),
        lambda model: model.gru.weight_hh_l0.data.mul_(0.5),
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: model.double(),
        lambda model: model.gru.register_forward_hook(print),
        lambda model: model.eval(),
    ],
)
def test_a_snapshot_notices(change):
    model = Configured()
    survey = Survey([model])
    snapshot = Snapshot(survey, survey.tensors)
    model(X)
    model.config.other = 1
    assert snapshot.holds()
    change(model)
    assert not snapshot.holds()
