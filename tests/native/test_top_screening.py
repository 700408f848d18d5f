"""A top-k after a large linear layer must give what the whole layer gives."""

import numpy as np
import pytest
from native.plans import N, forward_plan, normal, run_forward, spread

from bigru_rt._backends.native.assembly import assemble
from bigru_rt._backends.native.program import Op
from bigru_rt._plan import ops

pytestmark = pytest.mark.usefixtures("instruction_set")
WIDTH, DEPTH = 2051, 67


def layer_over(x, weight, bias):
    return ops.linear(x, ops.const(weight), spread(ops.const(bias), N))


def screens(plan):
    return any(each.op == Op.TOP_LINEAR for each in assemble(plan).sections[0].instructions)


@pytest.mark.parametrize("k", [1, 20, 500])
@pytest.mark.parametrize("kind", ["ordinary", "near ties", "exact ties", "banned", "nan bias"])
def test_top_k_is_that_of_all_the_outputs(kind, k):
    weight, bias, x = normal(0, WIDTH, DEPTH), normal(1, WIDTH), ops.given((N, DEPTH), 0)
    if kind == "near ties":
        weight, bias = weight[:1] + weight * 1e-3, bias * 0
        weight[::2] *= -1
    elif kind == "exact ties":
        weight, bias = np.tile(weight[:293], (7, 1)), bias * 0
    elif kind == "banned":
        bias[7:] = -np.inf
    elif kind == "nan bias":
        bias[1234] = np.nan
    plan = forward_plan([x], ops.topk(layer_over(x, weight, bias), k, True))
    assert screens(plan)
    rows = normal(2, 9, DEPTH)
    rows[1], rows[2, 5], rows[3] = 0, 1e4, rows[3] * 1e17
    (found,) = run_forward(plan, rows)[0]
    logits = rows.astype(float) @ weight.T + bias
    slack = 1e-5 * np.abs(rows).sum(1, keepdims=True) + 1e-6
    for (values, indices), expected, tolerance in zip(found, logits, slack[:, 0]):
        assert len(set(indices)) == k
        np.testing.assert_allclose(values, expected[indices.astype(int)], rtol=0, atol=tolerance)
        np.testing.assert_allclose(values, np.sort(expected)[::-1][:k], rtol=0, atol=tolerance)
    np.testing.assert_array_equal(run_forward(plan, rows[4:5], threads=1)[0][0][0], found[4])
    if kind == "exact ties" and k > 1:
        assert np.diff(found[0, 1, :7]).tolist() == [293] * 6


def test_argmax_is_screened_unless_something_else_reads_the_layer():
    weight, bias, x = normal(0, WIDTH, DEPTH), normal(1, WIDTH), ops.given((N, DEPTH), 0)
    layer, rows = layer_over(x, weight, bias), normal(2, 70, DEPTH)
    plan = forward_plan([x], ops.reduce(layer, "argmax"))
    assert screens(plan)
    np.testing.assert_array_equal(run_forward(plan, rows)[0][0], (rows @ weight.T + bias).argmax(1))
    for other in (layer, ops.reduce(layer, "sum"), ops.topk(layer, 3, False)):
        assert not screens(forward_plan([x], ops.reduce(layer, "argmax"), other))
