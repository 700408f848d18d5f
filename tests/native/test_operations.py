"""Every operation against float64, on odd sizes, for each instruction set."""

import numpy as np
import pytest
from native import plans
from native.oracle import ReferenceRow
from native.plans import N, batch_of, forward_plan, full, normal, part, run_forward, transposed, weight

from bigru_rt._backends.interface import Cause, Fault
from bigru_rt._backends.native import NativeEngine
from bigru_rt._plan import ops
from bigru_rt._plan.graph import Plan, Step
from bigru_rt._plan.sizes import symbol

pytestmark = pytest.mark.usefixtures("instruction_set")
SPECIAL = np.array([0, -0.0, 1, -1, 0.5, 2.5, -1.5, 1e-20, 30, -30, 200, -200, np.inf, -np.inf, np.nan], "f4")


def check(plan, *rows, tolerance=2e-5, precision="float32"):
    outputs = run_forward(plan, *rows, precision=precision)
    for i, row in enumerate(rows):
        expected = ReferenceRow(plan, *(row if isinstance(row, tuple) else (row,))).outputs
        for got, wanted in zip(outputs, expected, strict=True):
            assert got[i].shape == wanted.shape
            with np.errstate(over="ignore"):
                np.testing.assert_allclose(got[i], wanted.astype("f4"), rtol=tolerance, atol=tolerance)


def ragged(*shape, lengths=(1, 2, 7, 21)):
    return [normal(length, length, *shape) for length in lengths]


@pytest.mark.parametrize("fn", [*ops.UNARY, *ops.BINARY, "where"])
def test_elementwise_with_special_values(fn):
    inputs = [ops.given((N,), i) for i in range(ops.ARITY[fn])]
    grid = tuple(x.ravel() for x in np.meshgrid(*[SPECIAL] * len(inputs)))
    ordinary = tuple(normal(i, 1237) for i in range(len(inputs)))
    check(forward_plan(inputs, ops.elementwise(*inputs, fn=fn)), grid, ordinary, tolerance=1e-6)


@pytest.mark.parametrize("fn", ["exp", "tanh", "sigmoid", "expm1", "erf", "log", "log1p"])
def test_transcendentals_are_within_four_ulp(fn):
    x, small = ops.given((N,), 0), np.geomspace(1e-30, 12, 40001)
    values = np.concatenate([np.linspace(-87, 88.7, 40001), small, -small]).astype("f4")
    values = values[values > {"log": 0, "log1p": -1}.get(fn, -np.inf)]
    plan = forward_plan([x], ops.elementwise(x, fn=fn))
    expected = ReferenceRow(plan, values).outputs[0]
    errors = np.abs(run_forward(plan, values)[0][0] - expected) / np.spacing(np.abs(expected).astype("f4"))
    assert errors.max() <= 4


@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
@pytest.mark.parametrize(
    ("depth", "outputs"),
    [(0, 3), (1, 1), (7, 47), (33, 49), (129, 251), (1403, 29), (16, 1), (77, 2), (1024, 4)],
)
def test_linear(depth, outputs, activation):
    x = ops.given((N, depth), 0)
    plan = forward_plan([x], plans.dense(0, x, outputs, activation))
    for lengths in [*((n,) for n in range(1, 10)), (3, 70, 200)]:
        check(plan, *ragged(depth, lengths=lengths))


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.02), ("int8", 0.08)])
def test_reduced_precision_stays_close(precision, tolerance):
    x = ops.given((N, 67), 0)
    plan = forward_plan([x], plans.dense(7, plans.recurrent_layer(0, x, 37, 2), 51))
    for lengths in [(1,), (2,), (3, 9, 20, 5)]:
        check(plan, *ragged(67, lengths=lengths), precision=precision, tolerance=tolerance)


@pytest.mark.parametrize(("precision", "depth"), [("bfloat16", 301), ("int8", 304), ("int8", 65536)])
def test_reduced_precision_is_exact_on_extreme_whole_numbers(precision, depth):
    """The largest products, all of one sign, are what saturates or overflows a careless int8 kernel."""
    x, signs = ops.given((N, depth), 0), np.sign(normal(0, 53, depth))
    signs[0], signs[1] = 1, -1
    plan = forward_plan([x], ops.linear(x, ops.const(127 * signs), full(0, N, 53)))
    for lines in range(1, 10):
        check(plan, 127 * signs[:lines], precision=precision, tolerance=0)


@pytest.mark.parametrize("depth", [1, 7, 16, 45, 301, 2500])
def test_int8_rounds_each_activation_finely_whatever_its_neighbours(depth):
    """The weights are exact and follow the lines' signs, so the sums of products are as large as can be."""
    rng = np.random.default_rng(depth)
    sizes = [rng.random(depth) ** power for power in (0.01, 0.1, 0.5, 1, 4, 30)]
    sizes += [rng.random(depth) < share for share in (0.2, 0.5, 0.7, 0.9)]
    lines = (sizes * rng.choice([-1, 1], (len(sizes), depth)) + 1e-9).astype(np.float32)
    lines[::3] = np.abs(lines[::3])
    weight = 127 * np.concatenate([np.sign(lines), -np.sign(lines), np.eye(depth)[:50]])
    x = ops.given((N, depth), 0)
    plan = forward_plan([x], ops.linear(x, ops.const(weight), full(0, N, len(weight))))
    error = np.abs(run_forward(plan, lines, precision="int8")[0][0] - lines @ weight.T)
    assert (error <= np.outer(np.abs(lines).max(1) / 63.9, np.abs(weight).sum(1))).all()


def test_int8_keeps_nan():
    x = ops.given((N, 5), 0)
    rows = np.array([[1, np.nan, 0, 0, 0], [1, 2, 3, 4, np.inf], [0, 0, 0, 0, 0]])
    result = run_forward(forward_plan([x], plans.dense(0, x, 3)), rows, precision="int8")[0][0]
    assert np.isfinite(result).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize("window", [1, 3, 5])
def test_convolution(window):
    x = ops.given((N, 13), 0)
    check(forward_plan([x], plans.convolution(0, x, 19, window)), *ragged(13))


@pytest.mark.parametrize("fill", [-np.inf, -3.0])
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (37, 19), (131, 150)])
def test_attention(depth, width, fill):
    inputs = [ops.given(shape, i) for i, shape in enumerate([(N, depth), (depth,), (N, width), (N,), (N,)])]
    keys, query, values, bias, mask = inputs
    plan = forward_plan(inputs, ops.attention(keys, query, weight(0, depth), values, bias, mask, fill))
    rows = [
        (normal(0, n, depth), normal(1, depth), normal(2, n, width), normal(3, n), np.arange(n) % 3 == 1)
        for n in (1, 6, 300)
    ]
    check(plan, *rows)
    check(plan, rows[-1])


@pytest.mark.parametrize("depth", [1, 37, 131])
@pytest.mark.parametrize(
    ("centre", "spread", "gain"),
    [(0, 1, 1.5), (0, 60, 1.5), (28, 1, 1.5), (-28, 1, 1.5), (45, 1, 1.5), (-500, 1, 1.5), (0, 1e-4, 1e4)],
)
def test_attention_over_keys_that_outlast_the_steps(depth, centre, spread, gain):
    """Keys of any size, queries that cancel them, and tiny terms under a large weight."""
    keys = ops.given((N, depth), 0)
    queries = normal(0, 3, depth, scale=min(spread, 3)) - np.float32(centre)
    query, zeros = ops.gather(ops.const(queries), ops.token()), full(0, N)
    attended = ops.attention(keys, query, weight(1, depth, gain=gain), keys, zeros, zeros, -np.inf)
    weights = part(attended, depth, 9)
    plan = Plan((keys,), 1, (), (), (), Step((), (), weights, weights))
    given = normal(2, 11, depth, scale=spread) + np.float32(centre)
    rows, _ = NativeEngine(plan, 2).prefill(batch_of(given))
    reference = ReferenceRow(plan, given)
    for token in range(3):
        scores, faults = rows.step(np.array([token]))
        assert faults == []
        np.testing.assert_allclose(scores[0], reference.step(token), rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize("width", [1, 7, 67, 301])
def test_operations_along_an_axis(width):
    x = ops.given((N, 3, width), 0)
    outputs = []
    for source in (x, transposed(x), ops.view(x, (width, N), (0, 1, 0), [(2, 1), (0, 1)])):
        outputs += [ops.reduce(source, fn) for fn in ops.REDUCTIONS]
        outputs += [ops.softmax(source, False), ops.softmax(source, True), ops.cumsum(source)]
        outputs.append(ops.layer_norm(source, 1e-2))
    check(forward_plan([x], *outputs), *ragged(3, width))


def test_reductions_and_softmax_with_ties_and_special_values():
    x, inf = ops.given((N, 3), 0), np.inf
    rows = np.array([[2, 2, 1], [1, np.nan, np.nan], [-inf, 0, -inf], [-inf] * 3, [inf, 0, 1]])
    outputs = [ops.reduce(source, fn) for fn in ops.REDUCTIONS for source in (x, transposed(x))]
    check(forward_plan([x], *outputs, ops.softmax(x, False), ops.softmax(x, True)), rows)


@pytest.mark.parametrize("width", [1, 19, 150])
def test_matmul_in_every_layout(width):
    a, b = ops.given((N, 2, 5, width), 0), ops.given((N, 2, width, 7), 1)
    products = [ops.matmul(a, b), ops.matmul(a, transposed(a)), ops.matmul(transposed(a), a)]
    products.append(ops.matmul(transposed(b), transposed(a)))
    rows = [(normal(0, n, 2, 5, width), normal(1, n, 2, width, 7) / 4) for n in (1, 3)]
    check(forward_plan([a, b], *products), *rows)


def test_views_reshapes_and_concatenation():
    x = ops.given((N, 6), 0)
    flipped = ops.view(x, (N, 3), (N - 1, 5), [(0, -1), (1, -2)])
    rest = part(x, 1, N - 1)
    outputs = [flipped, rest, ops.reshape(transposed(x), (6 * N,)), ops.reshape(flipped, (N, 1, 3))]
    outputs += [
        ops.reshape(transposed(x), (2, 3, N)),
        ops.concat(x, flipped, x, axis=1),
        ops.reduce(transposed(rest), "sum"),
    ]
    outputs += [ops.concat(rest, x, axis=0), ops.iota(N), ops.size((3 * N + 1) // 2), plans.spread(x, 2)]
    outputs.append(ops.softmax(ops.view(rest, (N - 1, 4, 2), (0, 0), [(0, 1), ops.BROADCAST, (1, 3)]), False))
    check(forward_plan([x], *outputs), *ragged(6))


def test_gather_and_scatter():
    index, values = ops.given((N,), 0), ops.given((N,), 1)
    outputs = [ops.gather(weight(0, 9, 21), index), ops.gather(weight(1, 9), index)]
    outputs += [ops.gather(transposed(weight(2, 4, 9)), index)]
    outputs += [ops.scatter(weight(3, 9), index, values, add) for add in (False, True)]
    check(forward_plan([index, values], *outputs), (np.array([8, 0, 3, 8, 3]), normal(0, 5)))


def test_a_size_from_a_value_keeps_earlier_results():
    x, count = ops.given((N, 40), 0), ops.given((), 1)
    early = ops.elementwise(x, fn="tanh")
    bound = ops.bind(ops.elementwise(count, ops.reduce(ops.reduce(full(0, N, 2), "sum"), "sum"), fn="add"), 1)
    large = plans.spread(part(early, 0, symbol(1)), 50)
    guard = ops.guard(ops.elementwise(ops.reduce(ops.reduce(early, "sum"), "sum"), fn="exp"), "never")
    plan = forward_plan([x, count], early, ops.elementwise(large, fn="neg"), effects=[guard, bound])
    check(plan, (normal(0, 9, 40), 4), (normal(1, 9, 40), 9), (normal(2, 2, 40), 1))
    rows = [(normal(0, 3, 40), n) for n in (0, 1.5, 2, 4, np.nan)]
    faults = NativeEngine(plan, 1).forward(batch_of(*rows))[1]
    assert [fault[:2] for fault in faults] == [(row, Cause.SHAPE) for row in (0, 1, 3, 4)]


def test_faults_name_their_rows_and_spare_the_others():
    x = ops.given((N,), 0)
    guard = ops.guard(ops.elementwise(ops.size(N), ops.const(1), fn="ne"), "one token")
    table = weight(0, 9, 2)
    plan = forward_plan([x], ops.gather(table, part(x, 0, 3)), effects=[guard])
    rows = [[1], [1, 2], [1, 9, 2], [4, 5, 6], [-1, 0, 0]]
    outputs, faults = NativeEngine(plan, 2).forward(batch_of(*rows))
    assert faults == [
        Fault(0, Cause.GUARD, "one token"),
        Fault(1, Cause.SHAPE, ""),
        (2, Cause.INDEX, "", 9, 9),
        (4, Cause.INDEX, "", -1, 9),
    ]
    np.testing.assert_array_equal(outputs[0][3], table["value"][4:7])


def test_host_calls():
    def call(operands, symbols):
        if symbols == [2]:
            raise RuntimeError("refused")
        return operands[0].cumsum(1)[: 1 if symbols == [3] else None]

    x = ops.given((N, 4), 0)
    plan = forward_plan([x], ops.host(transposed(x), shape=(4, N), call=call, label="running sum"))
    check(plan, *ragged(4, lengths=(1, 5)))
    faults = NativeEngine(plan, 2).forward(batch_of(*ragged(4, lengths=(1, 2, 3))))[1]
    assert faults == [Fault(1, Cause.GUARD, "running sum"), Fault(2, Cause.GUARD, "running sum")]
