"""The sampler alone, beside the usual ways to draw with NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from native.plans import normal

import bigru_rt

K, P = 40, 0.9
pytestmark = pytest.mark.parametrize("vocab", [32_000, 128_000])


def draw_natively(**settings):
    return lambda logits: bigru_rt.sample(logits[None], **settings)[0]


def draw_by_partition(logits, rng=np.random.default_rng(0)):  # noqa: B008
    ids = np.argpartition(logits, -K)[-K:]
    running = np.exp(logits[ids] - logits[ids].max()).cumsum()
    return ids[np.searchsorted(running, rng.random() * running[-1])]


def draw_by_sort(logits):
    chances, ids = torch.from_numpy(logits).softmax(0).sort(descending=True)
    chances[chances.cumsum(0) - chances >= P] = 0
    return int(ids[torch.multinomial(chances, 1)])


@pytest.mark.parametrize(
    "draw",
    [draw_natively(top_k=K, seed=0), draw_natively(top_k=K), draw_by_partition],
    ids=["seeded", "unseeded", "numpy"],
)
def test_top_k(benchmark, vocab, draw):
    benchmark.group, logits = f"top-k of {vocab}", normal(0, vocab, scale=2)
    assert (logits > logits[benchmark(draw, logits)]).sum() < K


@pytest.mark.parametrize(
    "draw",
    [draw_natively(top_p=P, seed=0), draw_natively(top_p=P), draw_by_sort],
    ids=["seeded", "unseeded", "torch"],
)
def test_top_p(benchmark, vocab, draw):
    benchmark.group, logits = f"top-p of {vocab}", normal(0, vocab, scale=2)
    weights = np.exp(logits, dtype=float)
    assert weights[logits > logits[benchmark(draw, logits)]].sum() < (P + 1e-3) * weights.sum()
