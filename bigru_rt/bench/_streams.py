"""`--stream`: the time of one call that gives each live stream its next frames."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import Streamer, compile_stream, load
from .._nests import leaves
from . import _graph_peers
from ._export import written
from ._job import OURS, UsageError, brief
from ._models import LiveDenoiser, seeded
from ._options import Options
from ._results import StreamCase, StreamResult, speedups_of
from ._sources import STREAM_SHAPES, is_saved, pieces_of
from ._timing import settle

Call = Callable[..., Any]  # takes each input's next chunks, as [streams, time, ...]
Engine = Callable[[], Call]  # opens new streams
_CALLS = 64  # of the signal, which then begins again
_TOLERANCE = 1e-3
_FEWEST_FOR_P999 = 1000


def _ours(streamer: Streamer, streams: int) -> Engine:
    return lambda: partial(streamer.feed, [streamer.open() for _ in range(streams)])


def _peer(name: str, model: LiveDenoiser, chunk: np.ndarray, threads: int, folder: Path) -> Engine:
    """It runs the model as rewritten by hand, with the states of all streams stacked."""
    first = model.first_state(len(chunk))
    graph: Callable[[Sequence[Any]], Sequence[Any]]
    if name == "pytorch":
        graph = lambda given: model.advance(*map(torch.as_tensor, given))  # noqa: E731
    else:
        path = written(folder / "stream.onnx", model.advance, [model], [torch.from_numpy(chunk), *first])
        graph = _graph_peers.LOADERS[name](threads)(path)

    def opened() -> Call:
        torch.set_num_threads(threads if name == "pytorch" else 1)
        state: Sequence[Any] = [x.numpy() for x in first]

        def call(frames: np.ndarray) -> Any:
            nonlocal state
            output, *state = graph([frames, *state])
            return output

        return call

    return opened


def _values(engine: Engine, chunks: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    results = itertools.starmap(engine(), chunks)
    arrays = (np.asarray(x) for result in results for _, x in leaves(result, "", objects=True))
    return np.concatenate([x.ravel() for x in arrays if x.dtype.kind in "biufc"])


def _turn(engine: Engine, chunks: Sequence[Sequence[np.ndarray]], seconds: float) -> list[float]:
    settle()
    times, deadline = list[float](), time.perf_counter() + seconds
    gc.disable()
    try:
        while not times or time.perf_counter() < deadline:
            call = engine()
            for chunk in chunks:
                begin = time.perf_counter()
                call(*chunk)
                times.append(time.perf_counter() - begin)
    finally:
        gc.enable()
    return times


class StreamSubject:
    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder, self._shape = name, folder, STREAM_SHAPES.get(name)
        self._model: LiveDenoiser | None = None
        self._open: Callable[..., Any]
        if self._shape:
            self._model = seeded(LiveDenoiser, *self._shape.sizes)
            self._open = partial(compile_stream, self._model, example=torch.randn(1, 9, self._shape.sizes[1]))
        elif is_saved(name):
            self._open = partial(load, name)
        elif "forward" in (pieces := pieces_of(name)):
            self._open = partial(compile_stream, pieces.pop("forward"), **pieces)
        else:
            raise UsageError(f"--stream needs a model of a signal, but {name} decodes")
        try:
            self._reference = self._open(device="cpu", backend="torch", precision="float32")
        except (OSError, TypeError, ValueError) as error:
            raise UsageError(f"cannot stream {name}: {brief(error)}") from error
        if not isinstance(self._reference, Streamer):
            raise UsageError(f"--stream needs the file of a streamer, and {name} is not one")

    def _chunks(self, streams: int, frames: int) -> list[list[np.ndarray]]:
        """For each call and input. Integers are 0 or 1, which any table has."""
        model, random = self._reference._model, np.random.default_rng(0)

        def drawn(spec: Any) -> np.ndarray:
            shape = (streams, *(n if isinstance(n, int) else frames for n in spec.shape))
            return (
                random.standard_normal(shape, np.float32) if spec.is_float else random.integers(2, size=shape)
            )

        return [[*map(drawn, model.signature.inputs)] for _ in range(_CALLS)]

    def _engines(
        self, options: Options, chunk: np.ndarray
    ) -> Iterator[tuple[StreamResult, Callable[[], Engine]]]:
        for device, precision in itertools.product(options.device, options.precision):
            for threads in options.threads if device == "cpu" else [None]:
                if device != "cpu" or precision != "float16":
                    open_ours = partial(self._open, device=device, precision=precision, threads=threads)
                    result = StreamResult(OURS, precision, device, threads)
                    yield result, lambda opener=open_ours: _ours(opener(), len(chunk))  # type: ignore[misc]
        for name, threads in itertools.product(options.peers, options.threads):
            if self._model is not None and name in ("pytorch", *_graph_peers.LOADERS):
                result = StreamResult(name, "float32", "cpu", threads)
                yield result, partial(_peer, name, self._model, chunk, threads, self._folder)

    def _expected(self, chunks: list[list[np.ndarray]]) -> np.ndarray:
        if self._model is None:
            return _values(_ours(self._reference, len(chunks[0][0])), chunks)
        whole = self._model(torch.from_numpy(np.concatenate([chunk for (chunk,) in chunks], 1))).numpy()
        return np.concatenate([part.ravel() for part in np.split(whole, len(chunks), 1)])

    def measured(self, options: Options, say: Callable[[str], None]) -> Iterator[StreamCase]:
        frames = options.length or self._reference._model.frame_plan.timing.hop
        for streams in options.rows or [self._shape.streams if self._shape else 1]:
            case, chunks = StreamCase(self._name, streams, frames), self._chunks(streams, frames)
            say(f"{case.title}: loading engines and checking outputs")
            expected, timed = self._expected(chunks), []
            for result, make in self._engines(options, chunks[0][0]):
                case.results.append(result)
                try:
                    engine = make()
                    error = np.linalg.norm(_values(engine, chunks) - expected)
                except Exception as failure:
                    result.error = f"cannot run the model: {brief(failure)}"
                    continue
                result.relative_error = float(error) / max(float(np.linalg.norm(expected)), 1e-30)
                if result.precision == "float32" and not result.relative_error <= _TOLERANCE:
                    result.error = "its outputs differ from the reference's, so it was not timed"
                else:
                    timed.append((result, engine, list[float]()))
            say(f"{case.title}: timing")
            for _, (_, engine, times) in itertools.product(range(options.rounds), timed):
                times += _turn(engine, chunks, options.seconds)
            for result, _, times in timed:
                result.p50_us, result.p99_us, p999 = (np.percentile(times, (50, 99, 99.9)) * 1e6).tolist()
                result.p999_us = p999 if len(times) >= _FEWEST_FOR_P999 else None
                result.frames_per_second = streams * frames / float(np.mean(times))
            case.speedups = speedups_of([result for result, _, _ in timed], lambda result: result.p50_us)
            yield case
