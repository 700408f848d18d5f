"""The user's own code runs once for a batch of independent rows, and for each row otherwise."""

import os
import random
from unittest import mock

import pytest
import torch
from api import models
from api.models import BATCH, CHAT, ODD_SOURCE, ODD_TOKEN, expected, rows_of

import bigru_rt

X = torch.rand(16, 5, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_unexpected_fallback(recwarn):
    """They are expected here."""


class Counted:
    """An unrecordable model that shows the size of each batch that it is given."""

    def __init__(self, function, capsys):
        def model(x):
            print(len(x))
            return function(x * (1 + random.random()) if "WHILE_COMPILING" in os.environ else x)

        with mock.patch.dict(os.environ, WHILE_COMPILING="1"):
            self.forward = bigru_rt.compile_forward(model, example=(X[:2],), device="cpu")
        self._capsys = capsys
        assert "own PyTorch code" in self.forward.explain()

    def __call__(self, x):
        self._capsys.readouterr()
        return self.forward(x), [*map(int, self._capsys.readouterr().out.split())]


def test_independent_rows_are_compared_once_and_then_run_together(capsys):
    def layouts(x):
        return {
            "time first": x.cumsum(1).transpose(0, 1),
            "merged": x.flatten(0, 1),
            "ids": x.argmax(2),
            "n": 3,
        }

    model = Counted(layouts, capsys)
    for given, sizes in ((X, [16, 1, 1, 1]), (X.flip(0), [16]), (X[:, :3], [16, 1, 1, 1]), (X[:1], [1])):
        result, seen = model(given)
        torch.testing.assert_close(result, layouts(given))
        assert seen == sizes


DEPENDENT = {
    "a mean of the batch": lambda x: x + x.mean(0, keepdim=True),
    "a neighbour": lambda x: x + x.roll(1, 0),
    "a rare branch": lambda x: -x if (x > 9).any() else x,
    "a rare scale": lambda x: x / x.max().clamp(min=9),
    "one row only": lambda x: x.view(1, 20),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_could_meet_run_alone(capsys, name):
    model, rare = Counted(DEPENDENT[name], capsys), X.clone()
    rare[5, 0, 0] = 99
    for given in (X[:1].repeat(4, 1, 1), X, rare):
        torch.testing.assert_close(model(given)[0], torch.cat([DEPENDENT[name](row[None]) for row in given]))


class Loud(models.Counting):
    def step(self, token, state):
        print(len(token))
        return super().step(token, state)


def test_a_decoder_steps_its_rows_together(capsys):
    model, sources = models.lively(Loud), torch.cat([BATCH, BATCH + 1])
    runtime, settings = models.compiled(model), {**CHAT, "seed": 0, "max_new_tokens": 14}
    wanted = expected(model, sources, **settings)
    assert rows_of(runtime.generate(sources, **settings)) == wanted and len({*map(len, wanted)}) > 1
    capsys.readouterr()
    assert rows_of(runtime.generate(sources, **settings)) == wanted
    assert capsys.readouterr().out.split() == ["6"] * 14
    prompts = [[4] * n for n in range(6)]
    wanted = [models.decoded(model, s, p, max_new_tokens=5) for s, p in zip(sources, prompts)]
    assert rows_of(runtime.generate(sources, prompt=prompts, max_new_tokens=5)) == wanted
    with pytest.raises(ValueError, match="token id 99 in row 4"):
        runtime.generate(sources, prompt=[[4]] * 4 + [[99], [4]])


def test_a_decoder_that_branches_on_any_token_steps_each_row_alone():
    model, sources = models.lively(models.Moody), torch.cat([BATCH, torch.full((3, 1), ODD_SOURCE)], 1)
    settings = {**CHAT, "seed": 1, "logit_bias": {ODD_TOKEN: 2.0}}
    assert rows_of(models.compiled(model).generate(sources, **settings)) == expected(
        model, sources, **settings
    )


@torch.library.custom_op("tests::running_mean", mutates_args=())
def running_mean(x: torch.Tensor, axis: int) -> torch.Tensor:
    print(x.numel() // 20)
    return x.cumsum(axis) / torch.ones_like(x).cumsum(axis)


AROUND_A_MISSING_OPERATION = {
    "batch first": (lambda x: running_mean(x, 1), True),
    "time first": (lambda x: running_mean(x.transpose(0, 1), 0).transpose(0, 1), True),
    "merged": (lambda x: running_mean(x.flatten(0, 1), 1).view_as(x), True),
    "along the rows": (lambda x: running_mean(x.flatten(0, 1), 0).view_as(x), False),
}


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", AROUND_A_MISSING_OPERATION)
def test_a_missing_operation_runs_once_for_independent_rows(capsys, name, backend):
    (middle, is_independent), gru = AROUND_A_MISSING_OPERATION[name], torch.nn.GRU(4, 4, batch_first=True)

    def model(x):
        return gru(middle(gru(x)[0].contiguous()))[0]

    forward = bigru_rt.compile_forward(model, example=(X[:2],), device="cpu", backend=backend)
    assert "fused GRU sequence" in forward.explain() and "running_mean" in forward.explain()
    with torch.no_grad():
        wanted = torch.cat([model(row[None]) for row in X])
    torch.testing.assert_close(forward(X), wanted)
    capsys.readouterr()
    torch.testing.assert_close(forward(X.flip(0)), wanted.flip(0))
    assert capsys.readouterr().out.split() == (["16"] if is_independent else ["1"] * 16)
