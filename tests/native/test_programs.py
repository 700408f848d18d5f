"""The engine trusts no program. Under AddressSanitizer these tests also show that it stays in bounds."""

import random
from dataclasses import replace

import numpy as np
import pytest
from native import plans
from native.plans import N, batch_of, request

from bigru_rt._backends import native
from bigru_rt._backends.interface import Batch, Cause, Fault, History, Ragged, Search
from bigru_rt._backends.native.assembly import assemble
from bigru_rt._backends.native.extension import extension
from bigru_rt._backends.native.program import Op, Space
from bigru_rt._plan import ops
from bigru_rt._plan.sizes import symbol

BATCH = batch_of([3, 4, 5], [6])


def build(program):
    return extension().Model(program, native.instruction_set(), 1, 0)


def every_operation():
    """A screened decoder that uses the rest of the operations too."""
    plan = plans.translator(2003, 5, 66)
    source = plan.inputs[0]
    count = ops.bind(ops.size(N), 1)
    spread = ops.scatter(plans.full(0, 66), source, ops.cumsum(ops.iota(N)), True)
    square = ops.layer_norm(plans.spread(spread, symbol(1)), 1e-5)
    mixed = ops.reduce(
        plans.transposed(ops.matmul(ops.matmul(square, plans.transposed(square)), square)), "sum"
    )
    echoed = ops.host(mixed, shape=(66,), call=lambda operands, symbols: operands[0], label="echo")
    best = ops.topk(ops.uniform(plans.part(echoed, 0, 4), 40), 33, largest=True)
    echoed = ops.reshape(ops.fft(*[ops.reshape(best, (66,))] * 2, half=False), (132,))
    echoed = plans.part(echoed, 0, 66)
    t = ops.position(symbol(1), reverse=True)
    total = ops.carried(t, echoed, 0)
    following = ops.elementwise(total, ops.element(square, t), fn="add")
    (echoed,), (totals,), _ = ops.loop(
        t, {total: following}, [following], stop=ops.elementwise(t, t, fn="lt")
    )
    echoed = ops.elementwise(echoed, ops.reduce(plans.transposed(totals), "max"), fn="add")
    scores = ops.linear(echoed, ops.const(plans.normal(0, 2000, 66)), plans.full(0, 2000))
    echoed = ops.elementwise(echoed, plans.spread(ops.reduce(scores, "max"), 66), fn="add")
    initial = ops.elementwise(ops.elementwise(echoed, fn="tanh"), plan.outputs[0], fn="mul")
    return replace(plan, outputs=(initial,), effects=(count, ops.guard(ops.size(N), "empty")))


def replaced(tree, path, value):
    if not path:
        return value
    items = [replaced(item, path[1:], value) if i == path[0] else item for i, item in enumerate(tree)]
    return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)


def places(tree, path=()):
    if isinstance(tree, int | list):
        yield path, tree
    if isinstance(tree, tuple | list):
        for i, item in enumerate(tree):
            yield from places(item, (*path, i))


def corrupted(value, rng):
    if isinstance(value, list):
        return rng.choice([value[1:], value[:-1], value + value[-1:], value[::-1]])
    return rng.choice([value + 1, value - 1, value * 2, 0, -1, rng.randrange(40), 2**62, -(2**63), 2**70])


def exercise(program):
    model = build(program)
    model.forward(BATCH)
    faults = model.generate(BATCH, request(max_new_tokens=2, attention=True))[-1]
    session = extension().Session(model, BATCH, False)
    session.append(Ragged.of([[1]]), None)
    session.scores()
    session.begin(request(max_new_tokens=2, search=Search(2)))
    session.beam_search()
    session.restore([History()] * 2, session.slots())
    return "faulted" if faults else "ran"


def test_corrupted_programs_are_refused_or_run_in_bounds():
    program, rng = assemble(every_operation()), random.Random(0)
    assert {i.op for section in program.sections for i in section.instructions} >= set(Op) - {Op.CHECK}
    assert exercise(program) == "ran"
    outcomes, spots = set(), list(places(program))
    for _ in range(1200):
        path, value = rng.choice(spots)
        try:
            outcomes.add(exercise(replaced(program, path, corrupted(value, rng))))
        except (ValueError, IndexError, MemoryError):
            outcomes.add("refused")
    assert outcomes == {"ran", "faulted", "refused"}


def test_a_write_to_a_constant_is_refused():
    x = ops.given((N,), 0)
    program = assemble(plans.forward_plan([x], ops.gather(plans.weight(0, 9), x)))
    buffers = [
        (Space.CONSTANT, 0) if space == Space.KEPT else (space, size) for space, size in program.buffers
    ]
    with pytest.raises(ValueError, match="a constant is written"):
        build(program._replace(buffers=buffers))


@pytest.mark.parametrize(
    ("size", "start", "step"),
    [
        (N + 1, 0, 1),
        (N, 1, 1),
        (N, 0, -1),
        (N - 9, 0, 1),
        (N, 0, 2**62),
        (N * 2**62, 0, 0),
        (N // (N - 3), 0, 0),
    ],
)
def test_a_view_that_does_not_fit_is_a_fault(size, start, step):
    x = ops.given((N,), 0)
    plan = plans.forward_plan([x], ops.elementwise(ops.view(x, (size,), (start,), [(0, step)]), fn="neg"))
    assert native.NativeEngine(plan, 1).forward(batch_of([1, 2, 3]))[1] == [Fault(0, Cause.SHAPE, "")]


@pytest.mark.parametrize(
    "batch",
    [
        Batch(np.array([[4]]), [np.ones(3, "f4")]),
        Batch(np.array([[-1]]), [np.ones(3, "f4")]),
        Batch(np.array([[3]]), []),
        Batch(np.array([[3, 3]]), [np.ones(3, "f4")]),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(batch):
    with pytest.raises(ValueError, match=r"input|batch"):
        native.NativeEngine(plans.translator(), 1).prefill(batch)
