"""The convolution kernels against float64, for each instruction set."""

import numpy as np
import pytest
from native.plans import N, forward_plan, normal, run_forward, weight
from native.test_operations import check, ragged

from bigru_rt._backends.interface import Batch
from bigru_rt._backends.native import NativeEngine
from bigru_rt._plan import build, ops

pytestmark = pytest.mark.usefixtures("instruction_set")

# The weight's shape [groups, filters, height, width, channels], and the other arguments.
KINDS = {
    "one channel": ((1, 32, 3, 3, 1), {"pool": (2, 2), "activation": "relu"}),
    "odd": ((1, 67, 2, 3, 19), {"pool": (1, 3), "activation": "tanh"}),
    "wide with strides": ((1, 17, 5, 4, 40), {"stride": (2, 3)}),
    "dilated": ((1, 5, 2, 3, 7), {"dilation": (3, 2), "activation": "sigmoid"}),
    "grouped": ((3, 21, 3, 1, 5), {"pool": (2, 1)}),
    "depthwise": ((53, 1, 3, 2, 1), {"dilation": (1, 2), "pool": (2, 2), "activation": "relu"}),
    "one filter": ((1, 1, 2, 3, 21), {"activation": "tanh"}),
    "two filters": ((2, 2, 3, 2, 16), {"dilation": (1, 2)}),
    "three filters": ((1, 3, 2, 2, 37), {"pool": (2, 2)}),
    "many filters": ((1, 250, 7, 1, 9), {}),
    # Winograd's way, where the image is large enough.
    "quads": ((1, 67, 3, 3, 19), {"activation": "tanh"}),
    "quads pooled": ((1, 16, 3, 3, 32), {"pool": (2, 2), "activation": "relu"}),
    "quads pooled in height": ((1, 192, 3, 3, 16), {"pool": (2, 1)}),
    "quads pooled in width": ((1, 29, 3, 3, 150), {"pool": (1, 2), "activation": "sigmoid"}),
    "quads but for strides": ((1, 16, 3, 3, 16), {"stride": (1, 2)}),
    "quads but for dilation": ((1, 16, 3, 3, 16), {"dilation": (2, 1)}),
    "quads but for pooling": ((1, 16, 3, 3, 16), {"pool": (1, 3)}),
}


def plan_of(kind, images=()):
    """The image's width is the row's length, so that the strides differ from row to row."""
    shape, options = KINDS[kind]
    x = ops.given((N, *images, 7, shape[0] * shape[-1]), 0)
    filters = ops.const(normal(0, *shape, scale=np.prod(shape[2:]) ** -0.5))
    image = ops.elementwise(build.move(x, 0, -2), fn="neg")
    return forward_plan(
        [x], ops.convolution(image, filters, weight(1, shape[0] * shape[1]), **options)
    ), x.shape[1:]


@pytest.mark.parametrize("images", [(), (3,)])
@pytest.mark.parametrize("kind", KINDS)
def test_against_float64(kind, images):
    plan, shape = plan_of(kind, images)
    for lengths in [(5,), (6, 6, 41, 9)]:
        check(plan, *ragged(*shape, lengths=lengths))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bfloat16", 0.02), ("bfloat16_dot", 0.03), ("int8", 0.08)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_reduced_precision_stays_close(kind, precision, tolerance):
    plan, shape = plan_of(kind)
    check(plan, *ragged(*shape, lengths=(5, 41)), precision=precision, tolerance=tolerance)


@pytest.mark.parametrize("kind", ["quads", "quads pooled in height"])
def test_bfloat16_quads_are_those_of_the_rounded_filters(kind):
    shape, options = KINDS[kind]
    x, row = ops.given((7, N, shape[-1]), 0), normal(1, 7, 30, shape[-1])
    rounded = (normal(0, *shape).view(np.uint32) & 0xFFFF0000).view(np.float32)
    plan = forward_plan([x], ops.convolution(x, ops.const(rounded), weight(1, shape[1]), **options))
    batch = Batch(np.array([[30]]), [row.ravel()])
    exact, halved = (NativeEngine(plan, 2, each).forward(batch)[0][0] for each in ("float32", "bfloat16"))
    np.testing.assert_array_equal(halved, exact)


@pytest.mark.parametrize("length", [5, 23])
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(kind, length):
    plan, shape = plan_of(kind)
    row = normal(0, length, *shape)
    alone = run_forward(plan, row, threads=1)[0][0]
    for count, threads in [(1, 3), (3, 1), (40, 2)]:
        np.testing.assert_array_equal(run_forward(plan, *[row] * count, threads=threads)[0][count - 1], alone)


@pytest.mark.parametrize("kind", ["one channel", "depthwise"])
def test_pooling_keeps_nan_wherever_it_lies(kind):
    plan, shape = plan_of(kind)
    rows = [normal(0, 9, *shape) for _ in range(4)]
    for row, place in zip(rows, [(0, 0), (3, 0), (0, 3), (3, 3)]):
        row[place] = np.nan
    check(plan, *rows)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("kind", ["quads", "quads pooled", "quads pooled in height", "quads pooled in width"])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(kind, value):
    plan, shape = plan_of(kind)
    rows = [normal(0, 31, *shape) for _ in range(4)]
    for row, place in zip(rows, [(0, 0, 0), (7, 2, 5), (30, 6, 15)]):
        row[place] = value
    check(plan, *rows)
    np.testing.assert_array_equal(run_forward(plan, *rows)[0][3], run_forward(plan, rows[3])[0][0])


def padded_plan(kind, filters=None):
    shape, options = KINDS[kind]
    x = ops.given((N, 5, shape[0] * shape[-1]), 0)
    image = build.pad(ops.elementwise(build.move(x, 0, 1), fn="neg"), 0, 4, 3, ops.const(0))
    filters = normal(0, *shape, scale=np.prod(shape[2:]) ** -0.5) if filters is None else filters
    convolved = ops.convolution(image, ops.const(filters), weight(1, shape[0] * shape[1]), **options)
    return forward_plan([x], convolved), x.shape[1:]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.02), ("bfloat16_dot", 0.03)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_padding_are_skipped_without_changing_a_bit(kind, precision, tolerance):
    plan, shape = padded_plan(kind)
    rows = [normal(0, 70, *shape), np.zeros((70, *shape), np.float32), normal(1, 9, *shape)]
    check(plan, *rows, precision=precision, tolerance=tolerance)
    alone = run_forward(plan, rows[2], threads=1, precision=precision)[0][0]
    together = run_forward(plan, *rows[2:] * 5, threads=3, precision=precision)[0][3]
    np.testing.assert_array_equal(together, alone)


def test_padding_times_an_infinite_weight_is_nan():
    filters = normal(0, *KINDS["many filters"][0])
    filters[0, 7, 0, 0, 0] = np.inf
    plan, shape = padded_plan("many filters", filters)
    (found,) = run_forward(plan, normal(0, 70, *shape))[0]
    assert np.isnan(found[0, :, 7]).all() and np.isnan(found).sum() == 4 * 70
