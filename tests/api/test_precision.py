"""Reduced precision says what it costs on the example."""

import re
import warnings

import pytest
import torch
from capture.reference import lively
from torch import nn

import bigru_rt

pytestmark = pytest.mark.filterwarnings("error")


def stated_error(compiled, precision):
    return float(re.search(rf"Error at {precision} on the example: ([\d.]+)%", compiled.explain())[1]) / 100


def recurrent(units=1.0):
    """A layer and its input, whose first feature is `units` times as large as the others."""
    torch.manual_seed(0)
    gru, frames = lively(nn.GRU(40, 64, batch_first=True)).requires_grad_(False), torch.randn(4, 20, 40)
    frames[..., 0] *= units
    gru.weight_ih_l0[:, 0] /= units
    return gru, frames


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_explain_gives_the_error_of_the_worst_output(precision):
    gru, frames = recurrent()
    with warnings.catch_warnings(action="ignore"):
        forward = bigru_rt.compile_forward(gru, example=(frames,), precision=precision, device="cpu")
    error = max(
        float((got - exact).norm() / exact.norm()) for got, exact in zip(forward(frames), gru(frames))
    )
    assert error > 5e-4
    assert stated_error(forward, precision) == pytest.approx(error, abs=1e-4)


def test_a_large_error_is_warned_of_even_where_fallbacks_are_ignored():
    gru, frames = recurrent(units=1000)
    with pytest.warns(UserWarning, match=r"precision='int8'.* off by \d+%") as seen:
        bigru_rt.compile_forward(gru, example=(frames,), precision="int8", device="cpu")
    assert [each.category for each in seen] == [UserWarning]
    assert "Error at" not in bigru_rt.compile_forward(gru, example=(frames,), device="cpu").explain()


def test_a_shift_or_a_mask_does_not_hide_a_decoders_error():
    gru, frames = recurrent(units=1000)
    embed, cell, out = nn.Embedding(30, 8), nn.GRUCell(8, 64), nn.Linear(64, 30)

    def error_with(change):
        def step(token, hidden):
            hidden = cell(embed(token), hidden)
            return change(out(hidden)), hidden

        with pytest.warns(UserWarning, match="off by"):
            runtime = bigru_rt.compile(
                lambda x: gru(x)[1][0], step, example=(frames,), bos_id=1, precision="int8", device="cpu"
            )
        return stated_error(runtime, "int8")

    plain = error_with(lambda logits: logits)
    assert error_with(lambda logits: logits + 100) == pytest.approx(plain, rel=0.01)
    assert error_with(lambda logits: logits.masked_fill(torch.arange(30) == 0, -1e9)) > plain / 2


def test_ranks_count_only_where_there_are_no_floats():
    gru, frames = recurrent()

    def ranked(x):
        return gru(x)[0].topk(20)

    with warnings.catch_warnings(action="ignore"):
        both, ranks = (
            bigru_rt.compile_forward(each, example=(frames,), precision="bfloat16", device="cpu")
            for each in (ranked, lambda x: ranked(x).indices)
        )
    changed = float((ranks(frames) != ranked(frames).indices).float().mean())
    assert (
        stated_error(both, "bfloat16") < changed == pytest.approx(stated_error(ranks, "bfloat16"), abs=1e-4)
    )


def test_a_file_keeps_the_error_for_its_own_precision_only(tmp_path):
    gru, frames = recurrent()
    forward = bigru_rt.compile_forward(gru, example=(frames,), precision="bfloat16", device="cpu")
    forward.save(path := tmp_path / "gru.bigru")
    assert stated_error(bigru_rt.load(path, device="cpu"), "bfloat16") == stated_error(forward, "bfloat16")
    other = bigru_rt.load(path, device="cpu", precision="int8")
    assert "Error at int8 on the example: not measured" in other.explain()
