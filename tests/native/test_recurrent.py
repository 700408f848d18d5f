"""Each kind of recurrent cell against float64, on odd sizes, for each instruction set."""

import numpy as np
import pytest
from native import plans
from native.plans import N, batch_of, forward_plan, full, normal, run_forward, transposed, weight
from native.test_operations import check, ragged

from bigru_rt._backends.interface import Cause
from bigru_rt._backends.native import NativeEngine
from bigru_rt._backends.native.assembly import assemble
from bigru_rt._backends.native.program import Op
from bigru_rt._plan import build, ops

pytestmark = pytest.mark.usefixtures("instruction_set")
every_cell = pytest.mark.parametrize("cell", ops.GATES)


def state_width(cell, units):
    return 2 * units if cell == "lstm" else units


@every_cell
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("units", [1, 5, 37, 131])
def test_step(cell, units, fused):
    rows = ops.GATES[cell] * units
    gates, state, x = (ops.given((N, n), i) for i, n in enumerate((rows, state_width(cell, units), 19)))
    extra = (x, weight(2, rows, 19)) if fused else ()
    step = ops.recurrent_step(gates, state, weight(0, rows, units), weight(1, rows), *extra, cell=cell)
    for count in (1, 2, 5, 67):
        row = tuple(normal(i, count, node.shape[1]) for i, node in enumerate((gates, state, x)))
        check(forward_plan([gates, state, x], step), row)


def test_zero_state_times_infinite_weight_is_nan():
    gates, recurrent = ops.given((N, 9), 0), normal(0, 9, 3)
    recurrent[7, 1] = np.inf
    step = ops.recurrent_step(gates, full(0, N, 3), ops.const(recurrent), weight(1, 9))
    assert np.isnan(run_forward(forward_plan([gates], step), normal(0, 1, 9))[0][0, 0]).tolist() == [0, 1, 0]


@every_cell
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("units", [3, 37, 130])
def test_stacked_sequences(cell, units, directions):
    x, initial = ops.given((N, 11), 0), weight(9, directions * state_width(cell, units))
    first = plans.recurrent_layer(0, x, units, directions, cell=cell)
    second = plans.recurrent_layer(5, first, units, directions, initial, cell)
    for lengths in [(9,), (1, 14, 3), [1 + i % 5 for i in range(70)]]:
        check(forward_plan([x], second), *ragged(11, lengths=lengths))


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("units", "projected"), [(5, 2), (37, 36), (200, 101)])
def test_projected_lstm(units, projected, directions):
    x, initial = ops.given((N, 11), 0), weight(9, directions * (units + projected))
    states = plans.recurrent_layer(0, x, units, directions, initial, "lstm", projected)
    for lengths in [(9,), (1, 14, 3), [1 + i % 5 for i in range(70)]]:
        check(forward_plan([x], states), *ragged(11, lengths=lengths))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "bfloat16_dot", "int8"])
@pytest.mark.parametrize(
    ("cell", "units", "projected"),
    [("gru", 19, None), ("lstm", 270, None), ("lstm", 150, 70), ("tanh", 300, None)],
)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(cell, units, projected, precision):
    x = ops.given((N, 7), 0)
    plan = forward_plan([x], plans.recurrent_layer(0, x, units, 2, cell=cell, projected=projected))
    rows = ragged(7, lengths=[70, *range(1, 20)])
    alone = run_forward(plan, rows[0], threads=1, precision=precision)[0][0]
    for count, threads in [(1, 2), (1, 5), (2, 1), (3, 4), (20, 1), (20, 3)]:
        together = run_forward(plan, *rows[:count], threads=threads, precision=precision)[0][0]
        np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("cell", "units", "width"), [("gru", 20, 300), ("lstm", 70, 500), ("lstm", 170, 40)])
def test_a_sequence_that_multiplies_its_own_input_has_the_bits_of_a_linear_layer(
    cell, units, width, directions, precision
):
    x = ops.given((N, width), 0)
    states = plans.recurrent_layer(0, x, units, directions, cell=cell)
    fused, apart = forward_plan([x], states), forward_plan([x], states, states.inputs[0])
    assert Op.LINEAR not in {each.op for each in assemble(fused).sections[0].instructions}
    rows = ragged(width, lengths=[150, 37, 64])
    expected = run_forward(apart, *rows, threads=1, precision=precision)[0]
    for count, threads in [(1, 2), (1, 7), (3, 2), (3, 8)]:
        found = run_forward(fused, *rows[:count], threads=threads, precision=precision)[0]
        for own, wanted in zip(found, expected):
            np.testing.assert_array_equal(own, wanted)


@pytest.mark.parametrize(
    ("cell", "units"), [("gru", 96), ("gru", 143), ("lstm", 72), ("lstm", 113), ("lstm", 200), ("relu", 401)]
)
def test_a_lone_sequence_that_takes_two_steps_at_once_has_the_bits_of_a_batch(cell, units):
    x, initial = ops.given((N, 7), 0), weight(9, 2 * state_width(cell, units))
    layers = [plans.recurrent_layer(0, x, units, 2, first, cell) for first in (None, initial)]
    plan, rows = forward_plan([x], *layers), ragged(7, lengths=[1, 2, 3, 4, 65, 131, 131])
    check(plan, rows[4])
    together = run_forward(plan, *rows, threads=1)
    for k, row in enumerate(rows):
        for alone, expected in zip(run_forward(plan, row, threads=1), together):
            np.testing.assert_array_equal(alone[0], expected[k])


@every_cell
@pytest.mark.parametrize("units", [21, 390])
def test_a_step_has_the_bits_of_a_sequence(cell, units):
    x = ops.given((N, 7), 0)
    states = plans.recurrent_layer(0, x, units, 1, cell=cell)
    gates, _, *weights = states.inputs
    own = (ops.const(each["value"][0]) for each in weights)
    step = ops.recurrent_step(build.select(gates, 0, 3), build.select(states, 0, 2), *own, cell=cell)
    sequence, stepped = run_forward(forward_plan([x], states, step), normal(0, 4, 7))
    np.testing.assert_array_equal(stepped[0], sequence[0][3])


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("copied_too", [False, True])
@pytest.mark.parametrize("directions", [0, 1, 2], ids=["step", "one direction", "two directions"])
def test_gates_from_a_table(cell, directions, copied_too):
    ids, units = ops.given((N, 2), 0), 37
    rows, width = ops.GATES[cell] * units, state_width(cell, units)
    gates = ops.gather(weight(0, 11, rows * max(directions, 1)), transposed(ids))
    if directions:
        rest = (
            weight(1, 2, directions * width),
            weight(2, directions, rows, units),
            weight(3, directions, rows),
        )
        out = ops.recurrent_sequence(gates, *rest, cell=cell)
    else:
        out = ops.recurrent_step(
            gates, full(0.5, 2, N, width), weight(2, rows, units), weight(3, rows), cell=cell
        )
    plan = forward_plan([ids], out, *[gates] * copied_too)
    batch = [np.random.default_rng(n).integers(0, 11, (n, 2)) for n in (1, 9, 4)]
    check(plan, *batch)
    batch[0][0, 1], batch[2][3, 0] = -1, 11
    faults = NativeEngine(plan, 2).forward(batch_of(*batch))[1]
    assert [(fault.row, fault.cause) for fault in faults] == [(0, Cause.INDEX), (2, Cause.INDEX)]


@pytest.mark.parametrize("threads", [2, 3])
def test_rows_that_threads_start_apart_keep_their_bits_and_their_faults(threads):
    ids = ops.given((N,), 0)
    plan = forward_plan([ids], plans.recurrent_layer(0, ops.gather(weight(7, 9, 11), ids), 24, 2))
    alone, apart = NativeEngine(plan, 1), NativeEngine(plan, threads)
    for count in (300, 25, 140):  # each reuses the memory of the one before
        rows = [(np.arange(row, row + 1 + row * 7 % 40, dtype=np.float32) % 9,) for row in range(count)]
        rows[3][0][0] = rows[-2][0][-1] = 9
        ((found,), faults), ((expected,), _) = (x.forward(batch_of(*rows)) for x in (apart, alone))
        assert [(fault.row, fault.cause) for fault in faults] == [(3, Cause.INDEX), (count - 2, Cause.INDEX)]
        assert all(np.array_equal(a, b) for a, b in zip(found, expected, strict=True))


def test_sequence_with_leading_axes_and_no_steps():
    x = ops.given((N, 2, 4, 5), 0)
    empty = plans.recurrent_layer(0, ops.view(x, (0, 5), (0, 0, 0, 0), [(2, 1), (3, 1)]), 7, 2)
    check(forward_plan([x], plans.recurrent_layer(0, x, 7, 2), empty), *ragged(2, 4, 5, lengths=(1, 3)))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bfloat16", 0.02), ("bfloat16_dot", 0.03), ("int8", 0.08)]
)
@pytest.mark.parametrize(("cell", "projected"), [("gru", None), ("lstm", None), ("lstm", 20), ("tanh", None)])
def test_reduced_precision_stays_close(cell, projected, precision, tolerance):
    x = ops.given((N, 67), 0)
    plan = forward_plan([x], plans.dense(7, plans.recurrent_layer(0, x, 37, 2, None, cell, projected), 51))
    for lengths in [(1,), (2,), (3, 9, 20, 5)]:
        check(
            plan,
            *ragged(67, lengths=lengths),
            precision=precision,
            tolerance=tolerance * (1 + (cell == "tanh")),
        )
