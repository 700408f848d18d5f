"""Random graphs against float64: where a wrong stride or a buffer reused too soon would show."""

import random

import numpy as np
import pytest
from native import plans
from native.oracle import ReferenceRow
from native.plans import N, batch_of, normal

from bigru_rt._backends.native import NativeEngine
from bigru_rt._backends.native.assembly import assemble
from bigru_rt._backends.native.program import FUNCTIONS, Op, Space
from bigru_rt._plan import build, ops
from bigru_rt._plan.graph import Plan, Step
from bigru_rt._plan.sizes import product


def random_view(x, rng):
    start, shape, axes = [0] * x.rank, [], []
    for axis in rng.sample(range(x.rank), x.rank):
        n = x.shape[axis]
        choices = [(0, n, 1), (0, n, 1), (n - 1, n, -1), (0, (n + 1) // 2, 2), (n - 1, 1, 1)]
        start[axis], size, step = rng.choice(choices)
        shape.append(size)
        axes.append((axis, step))
    if x.rank < 4 and rng.random() < 0.3:
        place = rng.randint(0, x.rank)
        shape.insert(place, rng.choice([1, 2, N]))
        axes.insert(place, ops.BROADCAST)
    return ops.view(x, tuple(shape), tuple(start), axes)


def random_reshape(x, rng):
    shape, cut = list(x.shape), rng.randrange(x.rank)
    if x.rank < 4 and isinstance(shape[cut], int) and shape[cut] % 2 == 0:
        shape[cut : cut + 1] = 2, shape[cut] // 2
    else:
        shape[cut : cut + 2] = [product(shape[cut : cut + 2])]
    return ops.reshape(x, tuple(shape))


def grow(nodes, rng):
    x = rng.choice(nodes[-6:] if rng.random() < 0.6 else nodes)
    twin = rng.choice([y for y in nodes if y.shape == x.shape])
    choices = [
        lambda: random_view(x, rng),
        lambda: random_view(x, rng),
        lambda: random_reshape(x, rng),
        lambda: ops.elementwise(ops.elementwise(x, twin, fn="add"), fn="sin"),
        lambda: ops.concat(x, twin, axis=rng.randrange(x.rank)),
        lambda: ops.softmax(x, False),
    ]
    if x.rank >= 2:
        choices.append(lambda: ops.reduce(x, rng.choice(["sum", "max", "min"])))
        choices.append(lambda: ops.matmul(ops.softmax(x, False), plans.transposed(twin)))
    if isinstance(x.shape[-1], int):
        layer = plans.weight(len(nodes), x.shape[-1], x.shape[-1], gain=1)
        choices.append(lambda: ops.linear(x, layer, twin, "tanh"))
    nodes.append(rng.choice(choices)())


def resized(x, size):
    """Any tensor as a vector of a fixed size."""
    line = ops.reshape(x, (1, product(x.shape)))
    ramp = plans.spread(ops.elementwise(ops.iota(line.shape[1]), fn="cos"), size)
    mixed = ops.matmul(ops.softmax(line, False), plans.transposed(ops.cumsum(ramp)))
    return ops.elementwise(ops.reshape(mixed, (size,)), plans.weight(0, size), fn="add")


@pytest.mark.parametrize("seed", range(60))
def test_random_forward_passes(seed):
    rng, x = random.Random(seed), ops.given((N, 2, 6), 0)
    nodes = [x, plans.weight(0, 4, 6)]
    for _ in range(40):
        grow(nodes, rng)
    plan = plans.forward_plan([x], *rng.sample(nodes, 4), *nodes[-6:])
    rows = [normal(seed, length, 2, 6) for length in (1, 2, 5)]
    outputs = plans.run_forward(plan, *rows)
    for i, row in enumerate(rows):
        for got, expected in zip(outputs, ReferenceRow(plan, row).outputs, strict=True):
            np.testing.assert_allclose(got[i], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_random_decoders(seed):
    rng, x = random.Random(seed), ops.given((N, 6), 0)
    slots = (ops.slot((N, 6), 0), ops.slot((6,), 1), ops.slot((N, 6), 2))
    nodes = [x, ops.gather(plans.weight(0, 5, 6), ops.token()), *slots]
    for _ in range(30):
        grow(nodes, rng)
    updates = tuple(rng.choice([y for y in nodes if y.shape == slot.shape]) for slot in slots)
    logits = ops.elementwise(*(resized(y, 5) for y in nodes[-2:]), fn="add")
    plan = Plan(
        (x,), 1, (), (x, plans.weight(1, 6), ops.softmax(x, False)), slots, Step((), updates, logits, logits)
    )
    rows = [normal(seed, length, 6) for length in (1, 4)]
    state, models = (
        NativeEngine(plan, 2).prefill(batch_of(*rows))[0],
        [ReferenceRow(plan, row) for row in rows],
    )
    for token in (1, 4, 0):
        scores, faults = state.step(np.full(2, token))
        assert faults == []
        np.testing.assert_allclose(scores, [model.step(token) for model in models], rtol=1e-4, atol=1e-4)
        for saved, model in zip(state.slots(), models):
            for got, expected in zip(saved, model.slots, strict=True):
                np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_a_typical_step_copies_nothing():
    step = assemble(plans.translator()).sections[-1]
    mapped = [FUNCTIONS[each.argument] for each in step.instructions if each.op == Op.MAP]
    assert mapped == ["add", "exp"]  # the attention's query


@pytest.mark.parametrize(
    ("order", "axis", "copies"), [((0, 1, 2), 0, 0), ((2, 0, 1), 0, 0), ((1, 1, 0), 0, 1), ((0, 1, 2), 1, 3)]
)
def test_stacked_layers_write_straight_into_the_state(order, axis, copies):
    shape = (6, 3) if axis else (3, 6)
    x, slot = ops.given((N, 6), 0), ops.slot(shape, 0)
    layers = [ops.gather(plans.weight(0, 5, 6), ops.token())]
    for k in range(3):
        gates = plans.dense(k, layers[-1], 18)
        hidden = build.select(slot, axis, k)
        layers.append(ops.recurrent_step(gates, hidden, plans.weight(k + 3, 18, 6), plans.weight(k + 6, 18)))
    stacked = ops.concat(*(build.unsqueeze(layers[k + 1], axis) for k in order), axis=axis)
    logits = plans.dense(9, layers[-1], 5)
    plan = Plan((x,), 1, (), (plans.weight(1, *shape),), (slot,), Step((), (stacked,), logits, logits))
    step = assemble(plan).sections[-1]
    reads = 3 * axis  # a column of the state is copied to be read, too
    assert [each.op for each in step.instructions].count(Op.MAP) == copies + reads
    state, model = (
        NativeEngine(plan, 2).prefill(batch_of(normal(0, 1, 6)))[0],
        ReferenceRow(plan, normal(0, 1, 6)),
    )
    for token in (1, 4, 0):
        np.testing.assert_allclose(state.step(np.array([token]))[0][0], model.step(token), atol=1e-5)
        np.testing.assert_allclose(state.slots()[0][0], model.slots[0], atol=1e-5)


def test_a_chain_reuses_its_buffers():
    x = y = ops.given((N, 9), 0)
    for _ in range(20):
        y = ops.elementwise(y, fn="tanh")
    assert [space for space, _ in assemble(plans.forward_plan([x], y)).buffers].count(Space.START) == 1
