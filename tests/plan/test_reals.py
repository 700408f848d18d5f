"""Python's float arithmetic on sizes has Python's values on every backend."""

import math

import numpy as np
import pytest
import torch
from plan.backends import check_everywhere, faulted_rows

from bigru_rt._backends.interface import Cause
from bigru_rt._plan import ops
from bigru_rt._plan.graph import Plan
from bigru_rt._plan.sizes import REAL_FUNCTIONS, bounds, evaluate, real, symbol, to_int

N = symbol(0)
X = ops.given((N,), 0)
SIZES = [
    (real("mul", N, 0.7), lambda n: int(n * 0.7)),  # 90 * 0.7 is just below 63, but not in float32
    (real("ceil", real("div", N, 3)), lambda n: math.ceil(n / 3)),
    (real("round", real("div", N, 2)), lambda n: round(n / 2)),
    (real("floor", real("log2", 4 * N)), lambda n: math.floor(math.log2(4 * n))),
    (real("log10", 10 * N), lambda n: int(math.log10(10 * n))),
    (real("pow", N, 1 / 3), lambda n: int(n ** (1 / 3))),
    (real("abs", real("trunc", real("sub", 2.5, N))), lambda n: abs(math.trunc(2.5 - n))),
    (real("exp", real("log", N)), lambda n: int(math.exp(math.log(n)))),
    (real("min", math.inf, real("max", real("sqrt", N), 2)), lambda n: int(max(math.sqrt(n), 2))),
    (real("fmod", N, 2.5), lambda n: int(math.fmod(n, 2.5))),
    (real("add", real("lt", N, 8), real("le", N, 8)), lambda n: (n < 8) + (n <= 8)),
    (real("eq", real("mul", N, 0.1), 0.3), lambda n: int(n * 0.1 == 0.3)),
]
LENGTHS = [1, 2, 3, 5, 8, 10, 64, 90, 100, 125]


def test_the_cases_use_every_function():
    assert all(f"{fn}(" in repr(SIZES) for fn in REAL_FUNCTIONS)


def test_a_real_is_a_size_and_a_scalar():
    outputs = [ops.iota(to_int(x)) for x, _ in SIZES] + [ops.size(real("div", real("add", N, 2**24), 3))]
    check_everywhere(
        Plan((X,), 1, (), tuple(outputs)),
        [(np.zeros(n),) for n in LENGTHS],
        lambda x: [*(np.arange(python(len(x))) for _, python in SIZES), (len(x) + 2**24) / 3],
        rtol=2**-24,
        atol=0,
    )


@pytest.mark.parametrize("x", [x for x, _ in SIZES], ids=repr)
def test_its_bounds_hold(x):
    low, high = bounds(to_int(x))
    assert all(low <= evaluate(to_int(x), [n]) <= high for n in LENGTHS)


@pytest.mark.parametrize(
    "node",
    [
        ops.size(real("div", 1, N - 2)),
        ops.size(real("min", 0, real("log", N - 2))),
        ops.size(real("sqrt", N - 3)),
        ops.size(real("exp", 1000 * (3 - N))),
        ops.iota(to_int(real("max", real("mul", math.inf, 5 - 2 * N), 1))),
    ],
    ids=["division", "logarithm", "root", "overflow", "infinite size"],
)
def test_where_python_raises_the_row_is_faulted(node):
    assert faulted_rows(Plan((X,), 1, (), (node,)), [(np.zeros(n),) for n in (3, 2, 4)]) == [(1, Cause.SHAPE)]


def test_log2_and_fmod_are_exact():
    powers, other = np.exp2(np.arange(-100.0, 100)), ops.given((N,), 1)
    divisors = np.resize(np.float32([0.1, -3, 7, 1e-3]), len(powers))
    outputs = ops.elementwise(X, fn="log2"), ops.elementwise(X, other, fn="fmod")

    def reference(x, y):
        return np.arange(-100, 100), torch.fmod(torch.tensor(x), torch.tensor(y).double())

    check_everywhere(Plan((X, other), 1, (), outputs), [(powers, divisors)], reference, rtol=0, atol=0)
