from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from contract.operations import SIZES, check_operations
from contract.plans import M, N, batch_of, part, reference, request, sources, spread, translator

from bigru_rt._backends.interface import Cause, Fault
from bigru_rt._backends.pytorch import TorchEngine
from bigru_rt._plan import ops
from bigru_rt._plan.graph import Plan

X = ops.given((N,), 0)


def forward(rows, *outputs, effects=()):
    return TorchEngine(Plan((X,), 1, effects, outputs)).forward(batch_of([np.array(row) for row in rows]))


def test_a_bad_index_faults_only_its_row():
    rows = [[1, 2], [0, 57, 1], [np.nan], [-1], [2]]
    (result,), faults = forward(rows, ops.gather(ops.const([5, 6, 7]), X))
    assert [fault.row for fault in faults] == [1, 2, 3]
    assert faults[0] == Fault(1, Cause.INDEX, "", 57, 3)
    assert (result[0].tolist(), result[4].tolist()) == ([6, 7], [7])


@pytest.mark.parametrize(
    "node",
    [
        part(X, 0, 3),
        part(X, N - 3, 3),
        ops.reshape(X, (N // 2, 2)),
        ops.iota(N - 3),
        ops.reduce(part(X, 0, N - 1), "max"),
        ops.size(12 // (N - 1)),
    ],
    ids=repr,
)
def test_sizes_that_do_not_fit_fault_the_row(node):
    (alone,), none = forward([[1, 2, 3, 4]], node)
    (mixed,), faults = forward([[9], [1, 2, 3, 4]], node)
    assert none == [] and [fault[:2] for fault in faults] == [(0, Cause.SHAPE)]
    np.testing.assert_array_equal(mixed[1], alone[0])
    assert [fault[:2] for fault in forward([[9]], node)[1]] == [(0, Cause.SHAPE)]


def test_a_size_is_bound_from_a_value_after_its_guard():
    count = ops.view(X, (), (0,), [])
    effects = (ops.guard(ops.elementwise(count, ops.size(N), fn="le"), "too long"), ops.bind(count, 1))
    rows = [[2, 5, 6], [2**24, 1], [1.5, 1], [3, 8, 9, 1]]
    (result, _), faults = forward(rows, part(X, 0, M), spread(X, (M, M, N)), effects=effects)
    assert [fault[:2] for fault in faults] == [(1, Cause.GUARD), (2, Cause.SHAPE)]
    assert (result[0].tolist(), result[3].tolist()) == ([2, 5], [3, 8, 9])


def test_a_host_call_sees_one_row_and_may_fail():
    def call(operands, symbols):
        return {2: operands[0][::-1], 3: np.zeros(9)}[symbols[0]]

    (result,), faults = forward([[1], [1, 2], [1, 2, 3]], ops.host(X, shape=(N,), call=call, label="mine"))
    assert faults == [Fault(0, Cause.GUARD, "mine"), Fault(2, Cause.GUARD, "mine")]
    assert result[1].tolist() == [2, 1]


@pytest.mark.parametrize(("precision", "error"), [("float16", 0.02), ("bfloat16", 0.15), ("int8", 0.25)])
def test_precision_rounds_the_weights(precision, error):
    plan, rows = translator(), sources(5)
    scores, _ = TorchEngine(plan, precision=precision).prefill(batch_of(rows))[0].step(np.array([1]))
    assert 1e-5 < np.abs(np.log(scores) - reference(plan, rows[0], [1])[0]).max() < error


def generate(engine):
    options = {"temperature": 1, "top_k": 9, "top_p": 0.9, "presence_penalty": 0.5, "logprobs": True}
    return engine.generate(batch_of(sources(5, 2, 7)), request(**options))


def test_the_callers_torch_settings_change_nothing_and_are_left_alone():
    expected, generator = generate(TorchEngine(translator())), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"), torch.enable_grad():
            result = generate(TorchEngine(translator()))
            check_operations(TorchEngine, SIZES["ragged"])
            assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(result.logprobs, expected.logprobs)
    assert torch.equal(generator, torch.get_rng_state())


def test_threads_share_an_engine():
    engine = TorchEngine(translator())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(generate, [engine] * 8))
    assert all((result.tokens == generate(engine).tokens).all() for result in results)
