"""Transposed values: the copies that they need, and the rewrites that spare them."""

import numpy as np
import pytest
from native.plans import N, forward_plan, normal, run_forward, transposed

from bigru_rt._backends.native.lowering import lower
from bigru_rt._backends.native.program import Op
from bigru_rt._plan import build, ops
from bigru_rt._plan.optimise import optimise

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("width", [3, 4, 7, 33, 1100])
def test_a_transposing_copy(width):
    x = ops.given((N, width), 0)
    plan = forward_plan([x], transposed(x))
    for length in (1, 4, 6, 37, 1030):
        row = normal(0, length, width)
        np.testing.assert_array_equal(run_forward(plan, row)[0][0], row.T)


def test_channels_are_joined_and_reduced_where_they_lie():
    a, b = (ops.given((N, 3, channels), i) for i, channels in enumerate((20, 5)))
    joined = ops.concat(build.move(a, -1, 0), build.move(b, -1, 0), axis=0)
    plan = optimise(forward_plan([a, b], transposed(ops.reduce(joined, "max"))))
    copies = [call for call in lower(plan)[0].calls if call.op == Op.MAP]
    assert all(x.strides[-1] == 1 for call in copies for x in call.operands)
    row = normal(0, 9, 3, 20), normal(1, 9, 3, 5)
    np.testing.assert_array_equal(run_forward(plan, row)[0][0], np.concatenate(row, -1).max(1))
