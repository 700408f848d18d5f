"""No extension, no GPU, and a GPU that runs out of memory."""

import contextlib
import itertools
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from api import models
from api.models import BATCH, BOS, CHAT, SOURCES, expected, in_pieces, padded, rows_of
from gpu.emulated import EmulatedGpu, emulated_engine

import bigru_rt
from bigru_rt._backends import native
from bigru_rt._backends.pytorch import TorchEngine
from bigru_rt._backends.pytorch.plan_stepper import TorchStepper
from bigru_rt._fallback import cost, placement
from bigru_rt._runtime import arrays

SETTINGS = {**CHAT, "seed": 3, "min_new_tokens": 3, "logit_bias": {models.EOS: 1.0}}
MISSING = "the native extension has not been built"


class Card:
    """A GPU that is really PyTorch on the CPU. Its `fails_at`-th piece of work runs out of memory."""

    def __init__(self, monkeypatch):
        self.work, self.fails_at, self.objects = 0, None, weakref.WeakSet()
        self.alive_when_emptied = None
        self.error = lambda: torch.OutOfMemoryError("CUDA out of memory")
        card = self

        class Rows(TorchStepper):
            def advance(self, *arguments):
                stepped = super().advance(*arguments)
                card.spend(self)  # afterwards, so that the rows are spoilt
                return stepped

            def select(self, rows):
                return card.spend(super().select(rows))

        class Engine(TorchEngine):
            def _start(self, batch):
                card.spend(self)
                return super()._start(batch)

            def _prefill(self, batch):
                stepper, faults = super()._prefill(batch)
                stepper.__class__ = Rows
                return card.spend(stepper), faults

        self.make = lambda plan: self.spend(Engine(plan))
        monkeypatch.setattr(placement, "count_gpus", lambda: 1)
        monkeypatch.setattr(placement, "has_cuda_extension", lambda: True)
        monkeypatch.setattr(cost, "CLEAR_WIN", 0)  # so that device="auto" takes it
        monkeypatch.setattr(
            placement, "on_gpu", lambda plan, device, _: placement.Placement(self.make(plan), device)
        )
        monkeypatch.setattr(torch.cuda, "empty_cache", self._emptied)
        monkeypatch.setattr(placement.gc, "collect", lambda: None)  # slow, and it should not be needed

    def _emptied(self):
        self.alive_when_emptied = len(self.objects)

    def spend(self, holder=None):
        self.objects.update([holder] if holder is not None else [])
        self.work += 1
        if self.work == self.fails_at:
            raise self.error()
        return holder

    def fail_in(self, pieces):
        self.fails_at = self.work + pieces


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


@pytest.fixture(params=["extension", "no extension"])
def has_extension(request, monkeypatch):
    if request.param == "no extension":
        monkeypatch.setattr(native, "unavailable_reason", lambda: MISSING)
    return request.param == "extension"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("devices") / "model.bigru"
    models.shared(models.Translator)[1].save(path)
    return path


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(bigru_rt.FallbackWarning, match=match) as said:
        yield
    assert len(said) == 1


def test_without_the_extension_pytorch_runs_and_says_so(monkeypatch):
    monkeypatch.setattr(native, "unavailable_reason", lambda: MISSING)
    model = models.lively(models.Translator)
    with one_warning(f"{MISSING}; running in pure PyTorch"):
        runtime = models.compiled(model)
        assert rows_of(runtime.generate(SOURCES)) == expected(model, SOURCES)
    with one_warning("sampling in pure PyTorch"):
        assert bigru_rt.sample([[0, 1]], top_k=1).tolist() == [1]
    with pytest.raises(bigru_rt.StrictError, match=MISSING):
        models.compiled(model, strict=True)


def test_without_a_gpu_only_asking_for_one_warns(path, monkeypatch):
    monkeypatch.setattr(placement, "count_gpus", lambda: 0)
    runtime = bigru_rt.load(path)
    assert runtime.device == "cpu"
    with one_warning("no CUDA device 'cuda'"):
        assert bigru_rt.load(path, device="cuda").device == "cpu"
    for _ in range(2):
        with one_warning("no CUDA device 'cuda:1'"):
            assert runtime.to(torch.device("cuda", 1)) is runtime
    assert "Fallbacks: none" in runtime.to("cpu").explain()
    with pytest.raises(bigru_rt.StrictError, match="no CUDA device"):
        bigru_rt.load(path, device="cuda", strict=True)


def test_out_of_memory_at_load(card, path, has_extension):
    card.fail_in(1)
    with one_warning("ran out of memory"):
        runtime = bigru_rt.load(path, strict=has_extension)
    assert runtime.device == "cpu" and card.alive_when_emptied == 0
    assert ("native CPU engine" in runtime.explain()) == has_extension
    assert rows_of(runtime.generate(SOURCES)) == expected(models.shared(models.Translator)[0], SOURCES)


def with_a_state(runtime):
    state = runtime.prefill(SOURCES)
    state.step(BOS)
    state.feed([5, 6])
    said = in_pieces(state, [2, 1], **SETTINGS)
    return said, in_pieces(state.fork([4, 1]), [2], **SETTINGS), in_pieces(state, [2], **SETTINGS)


CALLS = {
    "generate": lambda r: rows_of(r.generate(SOURCES, prompt=[5], max_new_tokens=6, **SETTINGS)),
    "stream": lambda r: models.streamed(r.stream(SOURCES, prompt=[5], max_new_tokens=8, **SETTINGS)),
    "state": with_a_state,
    "beams": lambda r: rows_of(r.generate(SOURCES, num_beams=2, n_best=2, max_new_tokens=3)),
    "samples": lambda r: rows_of(r.generate(SOURCES, num_samples=2, max_new_tokens=3, **SETTINGS)),
    "score": lambda r: r.score(SOURCES, prompt=[5], targets=[6, 7]).argsort(0).tolist(),
}


@pytest.mark.parametrize("name", CALLS)
def test_out_of_memory_at_every_point_loses_nothing(card, path, has_extension, name):
    runtime = bigru_rt.load(path)
    card.work = 0
    wanted = CALLS[name](models.shared(models.Translator)[1])
    assert CALLS[name](runtime) == wanted and card.work > 4
    for point in range(1, card.work + 1):
        card.fail_in(point)
        with one_warning("ran out of memory"):
            assert CALLS[name](runtime) == wanted
        assert runtime.device == "cpu" and card.alive_when_emptied == 0
        assert runtime.to("cuda").device == "cuda"


def test_it_stays_on_the_cpu_and_takes_open_states_and_streams_along(card):
    model = models.lively(models.Translator)
    runtime, wanted = models.compiled(model, device="auto"), expected(model, SOURCES, **SETTINGS)
    state, stream = runtime.prefill(SOURCES), runtime.stream(SOURCES, **SETTINGS)
    first, steps = in_pieces(state, [4], **SETTINGS), list(itertools.islice(stream, 4))
    card.fail_in(1)
    with one_warning(r"until to\('cuda'\)"):
        runtime.generate(SOURCES)
    assert card.alive_when_emptied == 0 and "ran out of memory" in runtime.explain()
    work = card.work
    assert [a + b for a, b in zip(first, in_pieces(state, [28], **SETTINGS))] == wanted
    runtime.refresh()
    assert rows_of(runtime.generate(SOURCES, **SETTINGS)) == wanted
    assert models.streamed([*steps, *stream]) == padded(wanted)
    assert (runtime.device, card.work) == ("cpu", work)
    assert rows_of(runtime.to("cuda").generate(SOURCES, **SETTINGS)) == wanted
    assert card.work > work and "Fallbacks: none" in runtime.explain()


def test_a_restored_state_leaves_the_gpu(card, path, tmp_path):
    runtime = bigru_rt.load(path)
    state = runtime.prefill(SOURCES)
    state.generate(max_new_tokens=2, **SETTINGS)
    state.save(tmp_path / "state")
    wanted, restored = in_pieces(state, [6], **SETTINGS), runtime.restore(tmp_path / "state")
    card.fail_in(6)
    with one_warning("ran out of memory"):
        assert in_pieces(restored, [3, 3], **SETTINGS) == wanted


def test_a_stream_may_both_fail_guards_and_leave_the_gpu(card):
    model, settings = models.lively(models.Moody), {**SETTINGS, "logit_bias": {models.ODD_TOKEN: 2.0}}
    runtime, sources = models.compiled(model, device="cuda"), [*SOURCES, [models.ODD_SOURCE]]
    wanted = padded(expected(model, sources, max_new_tokens=9, **settings))
    for point in range(1, 12):
        runtime.to("cuda")
        card.fail_in(point)
        with warnings.catch_warnings(action="ignore"):
            assert models.streamed(runtime.stream(sources, max_new_tokens=9, **settings)) == wanted
        assert runtime.device == "cpu"


def test_a_forward_pass_leaves_the_gpu_between_chunks_too(card, has_extension):
    model = models.lively(models.Tagger)
    forward = bigru_rt.compile_forward(model, example=models.EXAMPLE)
    card.fail_in(1)
    with one_warning("ran out of memory"):
        torch.testing.assert_close(forward(BATCH), model(BATCH))
    chunked = forward.to("cuda").chunked()
    chunked.feed(BATCH[:, :3])
    card.fail_in(1)
    with one_warning("ran out of memory"):
        torch.testing.assert_close(chunked.feed(BATCH[:, 3:])["last"], model(BATCH)["last"])
    assert forward.device == "cpu" and card.alive_when_emptied == 0


def test_a_result_that_the_gpu_has_no_room_for_is_not_lost(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.Tensor, "to", full)
    with one_warning("returned on the CPU"):
        assert torch.equal(arrays.like(BATCH.numpy(), torch.device("cuda")), BATCH)


def test_threads_leave_the_gpu_together(card, path):
    runtime, wanted = bigru_rt.load(path), CALLS["stream"](models.shared(models.Translator)[1])
    card.fail_in(20)
    with one_warning("ran out of memory"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(CALLS["stream"], [runtime] * 8)) == [wanted] * 8


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("CUDA error: device-side assert triggered", RuntimeError),
        ("DefaultCPUAllocator: can't allocate memory", MemoryError),
    ],
)
def test_other_errors_are_not_retried(card, path, message, raised):
    runtime, card.error = bigru_rt.load(path), lambda: RuntimeError(message)
    card.fail_in(3)
    with pytest.raises(raised):
        runtime.generate(SOURCES)
    assert runtime.device == "cuda"


@pytest.mark.parametrize(("name", "point"), [("generate", 1), ("stream", 4), ("state", 5)])
def test_out_of_memory_in_the_cuda_backends_own_work(card, path, name, point):
    gpu = EmulatedGpu(interpret=False, before=lambda event: event in ("replay", "resident") and card.spend())
    card.make = lambda plan: card.spend(emulated_engine(plan, gpu=gpu))
    runtime = bigru_rt.load(path)
    runtime.warm_up(SOURCES, **SETTINGS)
    card.fail_in(point)
    with one_warning("ran out of memory"):
        assert CALLS[name](runtime) == CALLS[name](models.shared(models.Translator)[1])
    assert runtime.device == "cpu" and card.alive_when_emptied == 0
