"""Scenarios that need a process of their own. `python -m native.guest_scenarios NAME` runs one."""

import os
import resource
import signal
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import psutil
from native import plans
from native.plans import N, batch_of, request

from bigru_rt._backends.interface import Search
from bigru_rt._backends.native import NativeEngine
from bigru_rt._plan import ops

BATCH, FOREVER = batch_of(*plans.sources(2)), request(max_new_tokens=10**15)


def warm_engine():
    engine = NativeEngine(plans.translator(53, 19, 190), 2)
    return engine, engine.generate(BATCH, request()).tokens.tolist()


def fork():
    engine, expected = warm_engine()
    threading.Thread(target=engine.generate, args=(BATCH, FOREVER), daemon=True).start()
    for _ in range(5):
        time.sleep(0.01)
        if (child := os.fork()) == 0:
            same = engine.generate(BATCH, request()).tokens.tolist() == expected
            os._exit(0 if same and psutil.Process().num_threads() == 2 else 1)
        assert os.waitpid(child, 0)[1] == 0


def exit_while_generating():
    engine, plan = warm_engine()[0], plans.translator()
    hosted = ops.host(plan.step.logits, shape=(53,), call=lambda operands, _: operands[0], label="echo")
    calling_back = NativeEngine(replace(plan, step=replace(plan.step, logits=hosted)), 2)

    def keep_generating(engine, ask):
        while True:
            engine.generate(BATCH, ask)

    for arguments in [(engine, FOREVER), (engine, request()), (calling_back, FOREVER)]:
        threading.Thread(target=keep_generating, args=arguments, daemon=True).start()
    time.sleep(0.1)


def interrupt():
    """None of these calls would end within the test's timeout by itself."""
    engine, expected = warm_engine()
    x = ops.given((N,), 0)
    weights = plans.weight(0, 1, 3 * 1024, 1024), plans.weight(1, 1, 3 * 1024)
    memory = plans.full(0.5, N, 1024)
    for _ in range(300):
        gates = ops.reshape(
            ops.view(memory, (N, 3, 1024), (0, 0), [(0, 1), ops.BROADCAST, (1, 1)]), (N, 3072)
        )
        memory = ops.recurrent_sequence(gates, plans.full(0, 1024), *weights)
    encoder = NativeEngine(plans.forward_plan([x], memory), 2)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for call in (
        lambda: engine.generate(BATCH, FOREVER),
        lambda: plans.begun(engine, BATCH, replace(FOREVER, search=Search(3))).beam_search(),
        lambda: encoder.forward(batch_of(np.zeros(5000))),
    ):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            call()
        except KeyboardInterrupt:
            assert engine.generate(BATCH, request()).tokens.tolist() == expected
        else:
            raise AssertionError("the call was not interrupted")


def idle_threads_sleep():
    before = {thread.id for thread in psutil.Process().threads()}
    warm_engine()
    (worker,) = (psutil.Process(t.id) for t in psutil.Process().threads() if t.id not in before)
    while worker.status() != psutil.STATUS_SLEEPING:
        time.sleep(0.05)
    switches = worker.num_ctx_switches()
    time.sleep(0.2)
    assert (worker.status(), worker.num_ctx_switches()) == (psutil.STATUS_SLEEPING, switches)


def memory_cap():
    engine, expected = warm_engine()
    cap = psutil.Process().memory_info().vms + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    try:
        engine.generate(batch_of(np.ones(10**6)), request())
    except MemoryError:
        assert engine.generate(BATCH, request()).tokens.tolist() == expected
    else:
        raise AssertionError("no MemoryError")


def memory_is_flat():
    ask = request(max_new_tokens=10**15, temperature=1, top_k=9, frequency_penalty=0.1)
    engine = NativeEngine(plans.translator(53, 5, 8), 2)
    decoding = plans.begun(engine, BATCH, ask)
    sizes = []
    for turn in range(1100):
        decoding.decode(
            1000 if turn >= 600 else 1
        )  # the first turns only grow the scratch and the layout cache
        engine.generate(batch_of(np.ones(1 + turn % 300)), request(max_new_tokens=1))
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[600] < 6 << 20  # 8 bytes a token would be more


def torch_is_not_imported():
    warm_engine()
    assert "torch" not in sys.modules


if __name__ == "__main__":
    globals()[sys.argv[1]]()
