"""Sorting, Fourier transforms, running totals and noise, on every backend."""

import numpy as np
import pytest
import torch
from plan.backends import batch_of, check_everywhere, defined, engines, faulted_rows

from bigru_rt._backends.interface import Cause
from bigru_rt._plan import build, ops
from bigru_rt._plan.graph import Plan
from bigru_rt._plan.sizes import minimum, symbol

N = symbol(0)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_a_stable_sort(largest):
    x = ops.given((N,), 0)
    special = [np.nan, np.inf, -np.inf, 0.0, -0.0, -np.nan, 1, 1]
    rows = [(RNG.choice([*special, *RNG.normal(size=n)], n).astype("f4"),) for n in (1, 4, 40, 300, 2000)]
    rows += [(np.full(70, value, "f4"),) for value in special[:3]]

    def reference(x):
        ranked = torch.stack(torch.tensor(x).sort(descending=largest, stable=True))
        return ranked, ranked[:, :5]

    outputs = ops.topk(x, N, largest), ops.topk(x, minimum(N, 5), largest)
    check_everywhere(Plan((x,), 1, (), outputs), rows, reference, rtol=0, atol=0)


def test_topk_of_too_few_values_is_a_fault():
    x = ops.given((N,), 0)
    rows = [(np.ones(n),) for n in (3, 2)]
    assert faulted_rows(Plan((x,), 1, (), (ops.topk(x, 3, True),)), rows) == [(1, Cause.SHAPE)]


@pytest.mark.parametrize("vectors", [1, 19])
def test_fft_of_any_length(vectors):
    """Powers of two, small factors, and primes that take a convolution."""
    x = ops.given((N, vectors, 2), 0)
    real, imag = (build.move(build.select(x, -1, k), 0, 1) for k in range(2))
    outputs = ops.fft(real, imag, half=False), ops.fft(real, build.full(real.shape, 0), half=True)
    lengths = (1, 2, 3, 8, 31, 37, 74, 400, 512, 1009)
    rows = [((RNG.normal(size=(n, vectors, 2)) / n**0.5).astype("f4"),) for n in lengths]

    def reference(x):
        z = torch.view_as_complex(torch.tensor(x).double()).T
        return torch.view_as_real(torch.fft.fft(z)), torch.view_as_real(torch.fft.rfft(z.real))

    check_everywhere(Plan((x,), 1, (), outputs), rows, reference, rtol=0, atol=3e-6)


def test_running_totals():
    x = ops.given((N,), 0)
    rows = [
        (np.float32(row),) for row in ([-np.inf, -np.inf, 2, 1, 80, 80], [1, np.nan, 3], RNG.normal(size=30))
    ]

    def reference(x):
        x = torch.tensor(x).double()
        return x.cumsum(0), x.cumprod(0), x.cummax(0).values, x.logcumsumexp(0)

    outputs = tuple(ops.cumulative(x, fn) for fn in ("sum", "prod", "max", "logsumexp"))
    check_everywhere(Plan((x,), 1, (), outputs), rows, reference)


def test_noise_is_uniform_and_the_same_everywhere():
    x, key = ops.given((N,), 0), ops.given((4,), 1)
    plan = Plan((x, key), 1, (), (ops.uniform(key, N),))
    keys = [[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [2**21 - 1] * 4]
    rows = [(np.zeros(20000), np.array(each)) for each in keys]
    draws = np.array([defined(plan, row)[0] for row in rows])
    for engine in engines(plan):
        np.testing.assert_array_equal(engine.forward(batch_of(rows))[0][0], draws)
    assert draws.min() > 0 and draws.max() < 1
    assert np.abs(np.sort(draws) - np.linspace(0, 1, 20000)).max() < 0.015
    neighbours = np.concatenate([draws, np.roll(draws, 1, 1)])
    assert np.abs(np.corrcoef(neighbours) - np.eye(8)).max() < 0.03
