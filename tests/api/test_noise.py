"""Models that draw random numbers."""

import random

import numpy as np
import pytest
import torch
from capture.reference import assert_close, lively
from torch import distributions, nn
from torch.nn import functional as F

import bigru_rt

STRICT = {"strict": True, "device": "cpu"}
DRAWS = {
    "rand": lambda x: torch.rand(x.shape) * x,
    "randn_like": lambda x: x + torch.randn_like(x),
    "normal_": lambda x: x.new(x.size()).normal_(1, 2) * x,
    "normal": lambda x: torch.normal(x, x.flip(-1)),
    "uniform_": lambda x: torch.FloatTensor(len(x), 3).uniform_(-1, 3) + x,
    "bernoulli": lambda x: torch.bernoulli(x),
    "randint": lambda x: torch.randint(2, 7, x.shape) + x,
    "randperm": lambda x: x[:, torch.randperm(3)],
    "multinomial": lambda x: torch.multinomial(x, 2),
    "multinomial with replacement": lambda x: torch.multinomial(x, 4, True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x, 0.5, hard=True),
    "dropout": lambda x: F.dropout(x, 0.3, training=True),
    "Categorical": lambda x: distributions.Categorical(logits=x * 3).sample(),
    "Normal": lambda x: distributions.Normal(x, x).rsample((2,)).sum(0),
    "Beta": lambda x: distributions.Beta(x + 1, 2.0).sample(),
    "Gamma": lambda x: distributions.Gamma(x, 2.0).sample(),
    "StudentT": lambda x: distributions.StudentT(9.0, x, x).sample(),
    "Laplace": lambda x: distributions.Laplace(x, x).sample(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_pytorchs_distribution(name):
    torch.manual_seed(0)
    x, rows = torch.tensor([[0.2, 0.5, 0.9]]), 3000
    ours = bigru_rt.compile_forward(DRAWS[name], example=(x,), **STRICT)(x.expand(rows, 3), seed=0)
    theirs = torch.cat([DRAWS[name](x) for _ in range(rows)])
    assert ours.dtype == theirs.dtype and ours.shape == theirs.shape
    for a, b in zip(ours.view(rows, -1).T, theirs.view(rows, -1).T):  # Kolmogorov and Smirnov's test
        at = torch.cat([a, b])
        below = [torch.searchsorted(each.sort().values, at, right=True) for each in (a, b)]
        assert (below[0] - below[1]).abs().max() / rows < 0.06


class Variational(nn.Module):
    """Time-major, with a draw at each position."""

    def __init__(self):
        super().__init__()
        self.cell, self.prior = nn.GRUCell(7, 8), nn.Linear(8, 6)

    def forward(self, x):
        hidden, draws = x.new_zeros(x.size(1), 8), []
        for frame in x:
            mean, spread = self.prior(hidden).chunk(2, -1)
            draws.append(mean + torch.randn_like(mean) * F.softplus(spread))
            hidden = self.cell(torch.cat([frame, draws[-1]], -1), hidden)
        return torch.stack(draws)


def test_a_seed_fixes_a_forward_pass_everywhere(tmp_path):
    model, x = lively(Variational()), torch.randn(150, 3, 4)
    fast = bigru_rt.compile_forward(model, example=(x[:9, :2],), **STRICT)
    drawn = fast(x, seed=5)
    assert drawn.shape == (150, 3, 3) and not drawn.allclose(fast(x, seed=6))
    assert 0.3 < drawn.diff(dim=0).std() < 3
    fast.save(tmp_path / "model.bigru")
    assert bigru_rt.load(tmp_path / "model.bigru")(x, seed=5).equal(drawn)
    assert_close(bigru_rt.load(tmp_path / "model.bigru", backend="torch")(x, seed=5), drawn)
    with bigru_rt.Batcher(fast) as batcher:
        assert batcher.submit(x, seed=5).result().equal(drawn)
    assert fast(x, seed=[1, 2, 3])[:, 1:2].equal(fast(x[:, 1:2], seed=[2]))
    unseeded = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        unseeded.append(fast(x))
    assert unseeded[0].equal(unseeded[1]) and not unseeded[0].equal(unseeded[2])
    with pytest.raises(ValueError, match="seed"):
        fast(x, seed=-1)


def test_a_row_that_falls_back_draws_the_same_numbers():
    def model(x):
        noise = torch.randn_like(x)
        return noise + 0 * x.nanquantile(0.5) if x.max() > 1000 else noise

    fast = bigru_rt.compile_forward(model, example=(torch.ones(1, 5),), **STRICT | {"strict": False})
    with pytest.warns(bigru_rt.FallbackWarning):
        assert_close(fast(torch.full((3, 5), 1e4), seed=1), fast(torch.ones(3, 5), seed=1))


def test_a_seed_holds_for_a_model_that_is_not_recorded():
    def model(x):
        return x + torch.randn_like(x), torch.tensor([random.random()])

    x = torch.zeros(2, 5)
    with pytest.warns(bigru_rt.FallbackWarning, match="different results each time"):
        fast = bigru_rt.compile_forward(model, example=(x,), device="cpu")
    assert fast(x, seed=1)[0].equal(fast(x, seed=1)[0])
    assert not fast(x)[0].equal(fast(x)[0])


def test_a_draw_that_nothing_reads_is_dropped():
    fast = bigru_rt.compile_forward(
        lambda x: (torch.rand([]), x * 2)[1], example=(torch.ones(1, 5),), **STRICT
    )
    assert not fast._model.signature.draws_noise
    assert fast(torch.ones(2, 3), seed=0).equal(torch.full((2, 3), 2.0))


class NoisyDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(20, 8), nn.GRUCell(8, 8), nn.Linear(8, 20)

    def start(self, source):
        mean = self.embed(source).mean(1)
        return mean + torch.randn_like(mean)

    def step(self, token, hidden):
        hidden = self.cell(F.dropout(self.embed(token), 0.5, training=True), hidden)
        return self.out(hidden), hidden

    def loop(self, source, max_len=9):
        hidden, tokens = self.start(source), [torch.ones(len(source), dtype=torch.long)]
        for _ in range(max_len):
            scores, hidden = self.step(tokens[-1], hidden)
            tokens.append(scores.argmax(-1))
        return torch.stack(tokens[1:], 1)


def test_a_decoder_draws_in_its_start_and_in_each_step(tmp_path):
    torch.manual_seed(0)
    model, source = lively(NoisyDecoder()), torch.full((3, 6), 7)
    runtime = bigru_rt.compile(model.start, model.step, example=(source,), bos_id=1, **STRICT)
    out = runtime.generate(source, max_new_tokens=30, seed=3, logprobs=True)
    assert len({tuple(row) for row in out.tokens.tolist()}) == 3
    assert_close(runtime.score(source, targets=out.tokens, seed=3), out.logprobs)
    found = bigru_rt.accelerate(model.loop, example=(source,), **STRICT)
    assert found.generate(source, max_new_tokens=30, seed=3).tokens.equal(out.tokens)
    assert np.stack([*runtime.stream(source, max_new_tokens=30, seed=3)], 1).tolist() == out.tokens.tolist()

    state = runtime.prefill(source, seed=3)
    state.generate(max_new_tokens=10)
    state.save(tmp_path / "state")
    assert runtime.restore(tmp_path / "state").generate(max_new_tokens=20).tokens.equal(out.tokens[:, 10:])
