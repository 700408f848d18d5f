"""The engine as a guest in someone else's process."""

import ctypes
import ctypes.util
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from native import plans
from native.plans import N, batch_of, request

from bigru_rt._backends.native import NativeEngine
from bigru_rt._plan import ops


@pytest.mark.skipif(sys.platform != "linux", reason="the scenarios read Linux's thread and memory accounts")
@pytest.mark.parametrize(
    "scenario",
    [
        "fork",
        "exit_while_generating",
        "interrupt",
        "idle_threads_sleep",
        "memory_cap",
        "memory_is_flat",
        "torch_is_not_imported",
    ],
)
def test_in_its_own_process(scenario):
    command = [sys.executable, "-W", "ignore", "-m", "native.guest_scenarios", scenario]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")


def test_many_threads_get_the_serial_results():
    engine = NativeEngine(plans.translator(2003, 19, 130), 2)

    def generate(seed):
        batch = batch_of(*plans.sources(1 + seed % 4, seed=seed))
        return engine.generate(batch, request(temperature=1, top_k=20, seed=seed)).tokens.tolist()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(generate, range(120))) == list(map(generate, range(120)))


def test_a_host_call_may_use_the_engine_and_may_be_interrupted():
    def call(operands, symbols):
        if symbols == [3]:
            raise KeyboardInterrupt
        return operands[0] + (engine.forward(batch_of([10]))[0][0][0] if symbols == [2] else 1)

    x = ops.given((N,), 0)
    engine = NativeEngine(plans.forward_plan([x], ops.host(x, shape=(N,), call=call, label="nested")), 2)
    with pytest.raises(KeyboardInterrupt):
        engine.forward(batch_of([1, 2, 3]))
    assert engine.forward(batch_of([1, 2]))[0][0].tolist() == [[12, 13]]


def test_the_callers_floating_point_state_is_ignored_and_restored():
    libm, upward = (
        ctypes.CDLL(ctypes.util.find_library("m")),
        0x800 if platform.machine() == "x86_64" else 1 << 22,
    )
    plan, batch, ask = plans.translator(), batch_of([3, 4]), request(logprobs=True)
    expected = NativeEngine(plan, 2, "int8").generate(batch, ask).logprobs
    assert libm.fesetround(upward) == 0
    try:
        logprobs = NativeEngine(plan, 2, "int8").generate(batch, ask).logprobs
        assert libm.fegetround() == upward
    finally:
        libm.fesetround(0)
    np.testing.assert_array_equal(logprobs, expected)
    assert (np.float32(1e-38) / np.float32(4)).view(np.int32) != 0  # denormals still exist


def test_many_rows_go_through():
    engine = NativeEngine(plans.lookup_decoder(np.roll(np.eye(5), 1, 1)), 2)
    first = np.arange(100_000) % 5
    out = engine.generate(plans.no_inputs(len(first)), request(first[:, None], max_new_tokens=2))
    np.testing.assert_array_equal(out.tokens, (first[:, None] + [1, 2]) % 5)
