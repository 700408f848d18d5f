"""A batcher as a guest in a process. Each scenario runs in its own: `python test_process.py NAME MODEL`."""

import asyncio
import atexit
import os
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import bigru_rt

SOURCE, ENDLESS = np.array([[4, 9, 12]]), {"max_new_tokens": 10**7, "eos_id": []}


def fork(runtime):
    wanted = runtime.generate(SOURCE).tokens.tolist()
    with bigru_rt.Batcher(runtime) as batcher:
        running = batcher.submit(SOURCE, **ENDLESS)
        for _ in range(5):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                assert batcher.submit(SOURCE).result(30).tokens.tolist() == wanted
                with pytest.raises(RuntimeError, match="fork"):
                    running.result()
                batcher.close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        assert running.cancel()


def exit_while_busy(runtime):
    global batcher, stream
    batcher = bigru_rt.Batcher(runtime)
    stream = batcher.stream(SOURCE, **ENDLESS)
    batcher.submit(SOURCE, **ENDLESS), batcher.submit(np.repeat(SOURCE, 99, 0), **ENDLESS)
    bigru_rt.Batcher(runtime).submit(SOURCE, **ENDLESS)
    time.sleep(0.05)


def exit_while_a_thread_holds_the_lock(runtime):
    """Python stops daemon threads wherever they are, and then runs finalisers."""
    global stream
    batcher, has_lock = bigru_rt.Batcher(runtime), threading.Event()
    stream = batcher.stream(SOURCE, **ENDLESS)
    atexit._run_exitfuncs()
    threading.Thread(target=lambda: batcher._lock.acquire() and has_lock.set(), daemon=True).start()
    has_lock.wait()


def idle_threads_sleep(runtime):
    def switches():
        return sum(sum(psutil.Process(t.id).num_ctx_switches()) for t in psutil.Process().threads()[1:])

    with bigru_rt.Batcher(runtime) as batcher:
        batcher.submit(SOURCE, timeout=600).result()
        counts = []
        while len(counts) < 2 or counts[-1] != counts[-2]:
            assert len(counts) < 20
            time.sleep(0.3)
            counts.append(switches())


def memory_is_flat(runtime):
    async def client(batcher, requests):
        for k in range(requests):
            if k % 50:
                await batcher.generate(SOURCE, max_new_tokens=2, timeout=600)
            else:
                batcher.submit(SOURCE, **ENDLESS).cancel()
                await anext(batcher.stream(SOURCE, **ENDLESS))

    async def size_after(batcher, requests):
        await asyncio.gather(*(client(batcher, requests // 50) for _ in range(50)))
        return psutil.Process().memory_info().rss

    with bigru_rt.Batcher(runtime) as batcher:
        warm = asyncio.run(size_after(batcher, 10_000))
        assert asyncio.run(size_after(batcher, 100_000)) - warm < 4 << 20  # 40 bytes a request


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    from api import models

    path = tmp_path_factory.mktemp("batcher") / "model.bigru"
    models.shared(models.Translator)[1].save(path)
    return path


@pytest.mark.parametrize(
    "scenario",
    [fork, exit_while_busy, exit_while_a_thread_holds_the_lock, idle_threads_sleep, memory_is_flat],
)
def test_in_a_process_of_its_own(scenario, path):
    done = subprocess.run(
        [sys.executable, __file__, scenario.__name__, path], capture_output=True, timeout=300
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")


if __name__ == "__main__":
    globals()[sys.argv[1]](bigru_rt.load(sys.argv[2], device="cpu"))
