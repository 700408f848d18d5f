"""Scenarios that need a process of their own: `python -m api.scenarios NAME MODEL BACKEND`."""

import os
import resource
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import bigru_rt

SOURCES = [[4, 9, 12, 5, 7], [13]]
ENDLESS = {"max_new_tokens": 10**7, "eos_id": []}
CHAT = {
    "temperature": 1.0,
    "top_k": 9,
    "frequency_penalty": 0.01,
    "seed": 0,
    "stop": [[4] * 30],
    "eos_id": [],
}


def results(runtime):
    out = runtime.generate(SOURCES, **CHAT)
    return out.tokens.tolist(), out.finish_reasons


def in_background(work):
    def for_ever():
        while True:
            work()

    threading.Thread(target=for_ever, daemon=True).start()


def cap_memory(spare):
    cap = psutil.Process().memory_info().vms + spare
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def torch_is_not_imported(runtime):
    runtime.generate(SOURCES, temperature=1)
    runtime.generate(SOURCES, num_beams=2)
    runtime.score(SOURCES, targets=[4])
    runtime.prefill(SOURCES).generate()
    list(runtime.stream(SOURCES))
    runtime.explain()
    bigru_rt.sample([[0.0, 1.0]])
    assert "torch" not in sys.modules


def fork(runtime):
    wanted, state = results(runtime), runtime.prefill(SOURCES)
    in_background(lambda: state.generate(**ENDLESS))
    in_background(lambda: results(runtime))
    for _ in range(5):
        time.sleep(0.02)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            state.generate(max_new_tokens=1)
            os._exit(results(runtime) != wanted)
        assert os.waitpid(child, 0)[1] == 0


def exit_while_generating(runtime):
    in_background(lambda: runtime.generate(SOURCES, **ENDLESS))
    in_background(lambda: results(runtime))
    in_background(lambda: list(runtime.stream(SOURCES)))
    time.sleep(0.2)


def exit_while_handling_tensors(runtime):
    import torch

    source = torch.tensor(SOURCES[:1])
    in_background(lambda: runtime.generate(source, temperature=1.0).tokens)
    in_background(lambda: all(map(len, runtime.stream(source, **ENDLESS))))
    in_background(lambda: runtime.prefill(source).step(source[:, 0]))
    time.sleep(0.2)


def interrupt(runtime):
    """None of these calls would end within the test's timeout by itself."""
    wanted, many = results(runtime), SOURCES * 100
    state = runtime.prefill(many)
    untouched = state.fork()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for call in (
        lambda: runtime.generate(many, **ENDLESS),
        lambda: runtime.generate(SOURCES, num_beams=64, **ENDLESS),
        lambda: list(runtime.stream(many, **ENDLESS)),
        lambda: state.generate(**ENDLESS),
    ):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            call()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert results(runtime) == wanted
    assert (state.generate().tokens == untouched.generate().tokens).all()


def memory_cap(runtime):
    wanted = results(runtime)
    cap_memory(150 << 20)
    tall, wide = np.broadcast_to(4, (10**9, 5)), np.broadcast_to(4, (1, 10**10))
    for call in (
        lambda: runtime.generate(tall),
        lambda: runtime.generate(wide),
        lambda: runtime.generate(SOURCES, prompt=wide),
        lambda: runtime.score(SOURCES, targets=tall),
        lambda: runtime.prefill(SOURCES).feed(wide),
        lambda: runtime.generate(SOURCES, num_beams=10**9),
        lambda: runtime.generate(SOURCES, num_samples=10**9),
        lambda: runtime.generate(SOURCES, max_new_tokens=10**12),
    ):
        with pytest.raises(ValueError, match="above the limit"):
            call()
    with pytest.raises(MemoryError):
        runtime.generate(np.full((4, 10**6), 4, np.int8))
    assert results(runtime) == wanted
    assert runtime.generate(SOURCES, max_new_tokens=10**7, logit_bias={2: 99}).tokens.shape == (2, 1)


def many_rows(runtime):
    sources = np.random.default_rng(0).integers(3, 23, (100_000, 20))
    few = runtime.generate(sources[-300:], max_new_tokens=4).tokens
    cap_memory(150 << 20)
    assert (runtime.generate(sources, max_new_tokens=4).tokens[-300:] == few).all()


def memory_is_flat(runtime):
    def growth(work):
        work()
        before = psutil.Process().memory_info().rss
        for _ in range(10):
            work()
        return psutil.Process().memory_info().rss - before

    state = runtime.prefill(SOURCES[:1])
    stream = runtime.stream(SOURCES * 5, max_new_tokens=10**7, **CHAT)
    # A million tokens each. Four bytes kept for a token would be more.
    assert growth(lambda: [state.generate(max_new_tokens=500, **CHAT) and None for _ in range(200)]) < 2 << 20
    assert growth(lambda: all(next(stream).size for _ in range(10_000))) < 2 << 20
    assert state.generate(max_new_tokens=1).lengths == [1]


if __name__ == "__main__":
    globals()[sys.argv[1]](bigru_rt.load(sys.argv[2], device="cpu", backend=sys.argv[3], threads=2))
