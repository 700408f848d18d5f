"""A model that needs the whole future is refused, at its own line."""

import math

import pytest
import torch
import torch.nn.functional as F
from streams.models import C, Net, made, own_loop, plain
from torch import nn

import bigru_rt

EXAMPLE = torch.randn(1, 9, C)
BOTH_WAYS = nn.GRU(10, 4, batch_first=True, bidirectional=True)
REFUSED = [
    (lambda y: BOTH_WAYS(y)[0], "runs backwards"),
    (lambda y: y - y.mean(1, keepdim=True), "about the whole signal"),
    (lambda y: y / y.abs().max(), "about the whole signal"),
    (lambda y: y + y[:, -1:], "about the whole signal"),
    (lambda y: y / math.sqrt(y.size(1)), "length of the whole signal"),
    (lambda y: y * torch.linspace(0, 1, y.size(1))[:, None], "about the whole signal"),
    (lambda y: F.pad(y.mT, (2, 0), "circular"), "about the whole signal"),
    (lambda y: F.interpolate(y.mT, scale_factor=2, mode="linear", align_corners=True), "whole"),
    (lambda y: y.flip(1), "reads the signal backwards"),
    (lambda y: y[:, y.size(1) // 2 :], "from the signal's end"),
    (lambda y: y.softmax(1), "softmax needs all positions"),
    (lambda y: F.instance_norm(y.mT), "needs all positions"),
    (lambda y: F.scaled_dot_product_attention(y, y, y, is_causal=True), "as attention does"),
    (lambda y: y * 2 if y.size(1) > 20 else y, "a branch on a length"),
    (lambda y: y * 2 if y.size(1) > 5 else y, "a branch on a length"),
    (lambda y: y * 2 if y.size(1) > 1000 else y, "a branch on a length"),
    (lambda y: y * 2 if y.mean() > 0 else y, "a branch on a tensor's value"),
]


@pytest.mark.parametrize(("function", "reason"), REFUSED)
def test_the_refusal_names_the_reason_and_the_line(function, reason):
    with pytest.raises(ValueError, match=rf"cannot be streamed.*{reason}") as refusal:
        bigru_rt.compile_stream(made(plain(function)), example=EXAMPLE)
    assert f"test_refusals.py:{function.__code__.co_firstlineno}" in str(refusal.value)


def test_the_line_is_found_after_a_loop_and_beside_what_is_not_returned():
    def centred(net, x):
        y = own_loop(net, x)
        y.flip(1)
        return y - y.mean(1, keepdim=True)

    with pytest.raises(ValueError, match=f"test_refusals.py:{centred.__code__.co_firstlineno + 3}, "):
        bigru_rt.compile_stream(made(lambda: Net(centred, cell=nn.GRUCell(C, 10))), example=EXAMPLE)


def test_a_state_does_not_excuse_a_model_that_looks_at_the_future():
    with pytest.raises(ValueError, match="runs backwards"):
        bigru_rt.compile_stream(BOTH_WAYS, example=torch.randn(1, 9, 10), state=None)


def test_a_state_must_not_grow():
    def attend(x, past):
        past = x if past is None else torch.cat([past, x], 1)
        return F.scaled_dot_product_attention(x, past, past), past

    with pytest.raises(ValueError, match="state grows"):
        bigru_rt.compile_stream(attend, example=EXAMPLE[:, :1], state=None)


def test_a_model_needs_a_time_axis():
    with pytest.raises(ValueError, match="no time axis"):
        bigru_rt.compile_stream(nn.Sequential(nn.Flatten(), nn.Linear(9 * C, 3)), example=EXAMPLE)


def test_an_assertion_stays_as_a_guard():
    def checked(x):
        assert x.abs().max() < 1e6
        return x.cumsum(1)

    stream = bigru_rt.compile_stream(checked, example=EXAMPLE).open()
    with pytest.raises(bigru_rt.StrictError, match=r"test_refusals\.py"):
        stream.feed(torch.tensor([[1e7] * C, [0] * C]))
    assert stream.feed(EXAMPLE[0, :1]).equal(EXAMPLE[0, :1])
