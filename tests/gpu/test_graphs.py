"""When graphs are captured and dropped, on the emulated GPU."""

import contextlib
import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from contract.decoding import CHAT, ROWS, begun, rows_of
from contract.plans import batch_of, request, sources, translator
from gpu.emulated import EmulatedGpu, emulated_engine, graphs_only
from gpu.recorded_graph import HostAccessError

from bigru_rt import FallbackWarning
from bigru_rt._backends import pytorch
from bigru_rt._backends.cuda import other_threads

pytestmark = pytest.mark.filterwarnings("error::bigru_rt.FallbackWarning")


@pytest.fixture(autouse=True)
def without_earlier_threads(monkeypatch):
    """Those that other tests have left would put captures off."""
    earlier, every = threading.enumerate(), threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: [x for x in every() if x not in earlier])


@pytest.fixture(autouse=True)
def without_the_resident_kernel(monkeypatch):
    graphs_only(monkeypatch)


@pytest.fixture
def events():
    return []


@pytest.fixture
def gpu(events):
    return EmulatedGpu(interpret=False, before=events.append)


@pytest.fixture
def engine(gpu):
    return emulated_engine(translator(), gpu=gpu)


@pytest.fixture(scope="module")
def expected():
    return generate(pytorch.TorchEngine(translator()))


def generate(engine, rows=ROWS, **settings):
    return rows_of(engine.generate(batch_of(rows), request(**CHAT | settings)))


def warm_up(engine, rows=ROWS):
    engine.warm_up(batch_of(rows), request(**CHAT))


def fail(gpu, event, error):
    def before(happening):
        if happening == event:
            raise error

    gpu.cuda.before = before


def test_a_shape_runs_uncaptured_first_and_gives_the_same_bits_afterwards(engine, events):
    results, captures = [], []
    for _ in range(4):
        events.clear()
        results.append(engine.generate(batch_of(ROWS), request(**CHAT, logprobs=True)).logprobs.tolist())
        captures.append(events.count("capture"))
    assert captures == [0, 2, 1, 0] and results == results[:1] * 4
    assert events == ["replay"] * 3  # the start, eight steps, one step


def test_one_long_request_prepares_the_steps_for_all_usual_lengths(engine, events):
    plain = pytorch.TorchEngine(translator())
    assert generate(engine, sources(32), max_new_tokens=32) == generate(plain, sources(32), max_new_tokens=32)
    for length in (1, 20, 128):
        events.clear()
        assert generate(engine, sources(length)) == generate(plain, sources(length))
        assert "capture" not in events and "sampler" not in events


def test_after_warm_up_smaller_requests_and_streams_only_replay(engine, events):
    warm_up(engine, sources(4, 11, 2))
    plain = pytorch.TorchEngine(translator())
    for lengths in [(1,), (9, 3), (2, 2, 2)]:
        events.clear()
        rows = sources(*lengths, seed=1)
        assert generate(engine, rows) == rows_of(begun(engine, rows, request(**CHAT)).decode())
        assert set(events) == {"replay"} and generate(engine, rows) == generate(plain, rows)


@contextlib.contextmanager
def beside(work):
    done, errors = threading.Event(), []

    def run():
        try:
            work(done)
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert errors == []


def test_requests_do_not_capture_beside_a_training_thread(gpu, engine, events, expected):
    def train(done):
        while not done.is_set():
            torch.ones(200, 200).exp().sum()
            gpu.cuda.synchronize()

    with beside(train):
        assert all(generate(engine) == expected for _ in range(4))
        assert "capture" not in events and "call warm_up()" in engine.describe()[-1]
    assert generate(engine) == expected and events.count("capture") == 3


def test_a_thread_must_rest_for_as_long_as_it_has_worked(monkeypatch):
    now, has_worked = [0.0], threading.Event()
    monkeypatch.setattr(other_threads, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def work_then_wait(done):
        while time.thread_time() < 0.3:
            pass
        has_worked.set()
        done.wait()

    def asleep_at(seconds):
        now[0] = seconds
        return threads.are_asleep()

    threads = other_threads.OtherThreads()
    with beside(work_then_wait):
        has_worked.wait()
        assert [*map(asleep_at, (0, 0.15))] == [False, False]
        assert asleep_at(20) or asleep_at(40)  # its last moments of work may count only at the second look


def test_a_dropped_graph_leaves_the_others_their_cublas_workspace(gpu, engine, expected):
    other = emulated_engine(translator(), gpu=gpu)
    warm_up(other, sources(3))
    warm_up(engine)
    del other
    assert generate(engine) == expected


def test_graphs_that_take_too_much_memory_are_dropped_even_in_mid_stream(gpu, engine, expected):
    warm_up(engine)
    decoding = begun(engine, ROWS, request(**CHAT))
    first = rows_of(decoding.decode(4))
    gpu.memory_bytes = 1
    generate(engine, sources(40))
    assert [a + b for a, b in zip(first, rows_of(decoding.decode(99)))] == expected
    assert engine.describe()[-1] == "shapes captured: 0 of 1 seen"
    warm_up(engine, sources(3))  # in a new pool, since the old one went with its last graph


def test_a_failed_capture_warns_once_and_changes_no_result(gpu, engine, expected):
    fail(gpu, "capture", RuntimeError("not permitted"))
    with pytest.warns(FallbackWarning, match="not permitted") as caught:
        assert all(generate(engine) == expected for _ in range(4))
    assert len(caught) == len(engine.fallback_reasons) == 1


@pytest.mark.parametrize("event", ["gru", "capture", "replay"])
def test_out_of_memory_propagates_and_is_not_held_against_a_kernel(gpu, event, expected):
    fail(gpu, event, torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        engine = emulated_engine(translator(), gpu=gpu)
        warm_up(engine, sources(3))
        generate(engine, sources(3))
    fail(gpu, None, None)
    engine = emulated_engine(translator(), gpu=gpu)
    assert generate(engine) == expected and engine.fallback_reasons == []


def test_an_interrupted_capture_leaves_the_engine_usable(gpu, engine, expected):
    def before(event):
        if event == "sampler" and gpu.cuda.capturing.is_set():
            raise KeyboardInterrupt

    gpu.cuda.before = before
    with pytest.raises(KeyboardInterrupt):
        warm_up(engine)
    fail(gpu, None, None)
    assert all(generate(engine) == expected for _ in range(3))


def test_dropping_an_engine_frees_its_tensors_without_the_collector(gpu):
    engine = emulated_engine(translator(), gpu=gpu)
    warm_up(engine, sources(3))
    held = [weakref.ref(x) for x in (engine.program, *engine._graphs._cached.values(), *gpu._graphs)]
    gc.disable()
    try:
        del engine
        assert len(held) > 3 and all(reference() is None for reference in held)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.numpy(),
        lambda x: torch.from_numpy(np.ones(2)),
    ],
)
def test_the_graph_stand_in_catches_host_access(gpu, body):
    x = torch.ones(2)
    with torch.inference_mode(), pytest.raises(HostAccessError):
        gpu.capture(lambda: body(x))
