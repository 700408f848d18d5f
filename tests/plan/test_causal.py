"""Which forward passes may carry their state, and that they then compute the same."""

import numpy as np
import pytest
import torch
from capture.reference import assert_close, lively
from torch import nn

import bigru_rt
from bigru_rt._plan.streaming import NotCausal, as_decoder
from bigru_rt._runtime import CompiledModel
from bigru_rt._signature import Signature

V, H = 31, 12


class Reader(nn.Module):
    def __init__(self, summary, both_ways=False):
        super().__init__()
        self.embed, self.places, self.norm = nn.Embedding(V, H), nn.Embedding(300, H), nn.LayerNorm(H)
        self.gru = nn.GRU(H, H // (1 + both_ways), 2, bidirectional=both_ways)
        self.first = nn.Parameter(torch.randn(2 + 2 * both_ways, 1, H // (1 + both_ways)))
        self.out, self.summary = nn.Linear(H, V), summary

    def forward(self, ids):
        x = self.embed(ids) + self.places(torch.arange(ids.size(1)))
        states, last = self.gru(x.transpose(0, 1), self.first.repeat(1, len(ids), 1))
        return self.out(self.summary(self.norm(states.transpose(0, 1) + x), last))


def compiled(summary, **options):
    torch.manual_seed(0)
    model = lively(Reader(summary, **options))
    return model, bigru_rt.compile_forward(
        model, example=(torch.randint(V, (1, 9)),), strict=True, device="cpu"
    )


@pytest.mark.parametrize(
    "summary",
    [
        lambda x, _: x[:, -1],
        lambda x, last: last[-1] + last[0],
        lambda x, _: x.mean(1) + x.amax(1),
        lambda x, _: x[:, 0] * x[:, -1],
    ],
)
def test_carrying_the_state_equals_reading_everything_again(summary):
    model, forward = compiled(summary)
    ids, core = torch.randint(V, (2, 20)), forward._model
    state = bigru_rt.Runtime(
        CompiledModel(Signature((), vocabulary=V), as_decoder(core.unoptimised_plan), core.options)
    ).prefill(rows=2)
    for t in range(20):
        assert_close(state.step(ids[:, t]), model(ids[:, : t + 1]))
    chunks = forward.chunked()
    for begin, end in ((0, 1), (1, 8), (8, 20)):
        assert_close(chunks.feed(np.asarray(ids[:, begin:end])), model(ids[:, :end]))


@pytest.mark.parametrize(
    ("summary", "options"),
    [
        (lambda x, _: x[:, -1], {"both_ways": True}),
        (lambda x, _: x[:, -3:].sum(1), {}),
        (lambda x, _: x.flip(1).cumsum(1).tanh().sum(1), {}),
        (lambda x, _: (x - x.mean(1, keepdim=True)).relu().sum(1), {}),
        (lambda x, _: (x.softmax(1) * x).sum(1), {}),
        (lambda x, _: (x / x.size(1)).tanh().sum(1), {}),
    ],
)
def test_what_looks_ahead_is_refused(summary, options):
    with pytest.raises(NotCausal):
        as_decoder(compiled(summary, **options)[1]._model.unoptimised_plan)


def test_a_branch_on_the_length_stays_a_guard():
    _, forward = compiled(lambda x, _: x[:, -1] * (2 if x.size(1) > 5 else 1))
    ids, core = torch.randint(V, (1, 3)), forward._model
    decoder = CompiledModel(Signature((), vocabulary=V), as_decoder(core.unoptimised_plan), core.options)
    for call in (
        lambda: forward.chunked().feed(ids),
        lambda: bigru_rt.Runtime(decoder).prefill().step(ids[:, 0]),
    ):
        with pytest.raises(bigru_rt.StrictError, match="a branch on a length"):
            call()
