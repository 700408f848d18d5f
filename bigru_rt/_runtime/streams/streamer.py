"""A model for live signals, and the state of each signal."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any, NoReturn, Self

import numpy as np

from ..._files import stream_file
from ..arrays import CPU, device_of
from ..compiled import Compiled
from ..model import CompiledModel
from .engine import StreamEngine
from .outputs import Grouping
from .portable import PortableStreams


def device_for_streams(device: Any) -> Any:
    """A frame takes less time on the CPU than a GPU takes to start a kernel."""
    return "cpu" if device == "auto" else device


class Stream:
    """One live signal, from `Streamer.open`. A call that raises leaves it as it was."""

    __slots__ = ("__weakref__", "_backend", "_device", "_engine", "_state")

    def __init__(self, engine: StreamEngine, state: Any, device: Any = None) -> None:
        self._engine, self._backend, self._state = engine, engine.backend, state
        self._device = device  # of the last chunk, for what `flush` returns

    def _current(self) -> Any:
        """The state, on the backend that its streamer now has."""
        if self._state is None:
            raise ValueError("the stream is closed")
        if self._backend is not self._engine.backend:
            self._state, self._backend = self._engine.restored(*self._state.save()), self._engine.backend
        return self._state

    @property
    def position(self) -> int:
        """The number of frames that it has been fed."""
        return int(self._current().fed)

    def feed(self, chunk: Any, *others: Any) -> Any:
        """Takes the next frames of each input, and returns the frames of output that they complete."""
        engine = self._engine
        if not others and (result := engine.quickly(engine.feed_one, self._state, chunk)) is not None:
            self._device = None if type(chunk) is np.ndarray else CPU
            return result
        device, frames = device_of([chunk, *others]), engine.read([[x] for x in (chunk, *others)], 1)
        result = engine.feed([self._current()], frames, False, Grouping.ONE, device)
        self._device = device
        return result

    def flush(self) -> Any:
        """Ends the signal, and returns the output that was held back. The stream then begins anew."""
        return self._engine.feed(
            [self._current()], self._engine.no_frames(1), True, Grouping.ONE, self._device
        )

    def reset(self) -> None:
        """Begins a new signal."""
        self._current().reset()

    def fork(self) -> Stream:
        """An independent copy."""
        return Stream(self._engine, self._current().fork(), self._device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state for `Streamer.restore`, atomically."""
        fed, floats = self._current().save()
        saved = stream_file.SavedStream(fed, floats, self._device is not None)
        stream_file.save(path, saved, self._engine.fingerprint)

    def close(self) -> None:
        """Frees the state, as dropping the stream does."""
        self._state = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    __copy__ = fork

    def __deepcopy__(self, memo: Any) -> Stream:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be pickled; use stream.save() and streamer.restore()")


class Streamer(Compiled):
    """A model for live signals, from `compile_stream` or `load`."""

    def __init__(self, model: CompiledModel) -> None:
        super().__init__(model)
        self._engine = StreamEngine(model)

    @property
    def delay(self) -> int:
        """The most frames of output that a stream holds back, because the model looks ahead."""
        return self._engine.plan.timing.delay

    def open(self) -> Stream:
        return Stream(self._engine, self._engine.backend.open())

    def restore(self, path: str | os.PathLike[str]) -> Stream:
        """The stream that `Stream.save` wrote."""
        engine = self._engine
        saved = stream_file.load(path, engine.fingerprint, engine.plan)
        device = CPU if saved.gives_torch and "torch" in sys.modules else None
        return Stream(engine, engine.restored(saved.fed, saved.floats), device)

    def feed(self, streams: Iterable[Stream], chunks: Any, *others: Any) -> Any:
        """Advances the streams together. Each input is [streams, time, ...], or a list of any lengths."""
        engine = self._engine
        if not others and (result := engine.quickly(engine.feed_stacked, streams, chunks)) is not None:
            if type(chunks) is not np.ndarray:
                for stream in streams:
                    stream._device = CPU
            return result
        streams, inputs = self._own(streams), [chunks, *others]
        device, frames = device_of(inputs), engine.read(inputs, len(streams))
        grouping = Grouping.LISTED if isinstance(chunks, (list, tuple)) else Grouping.STACKED
        result = engine.feed([stream._current() for stream in streams], frames, False, grouping, device)
        for stream in streams:
            stream._device = device
        return result

    def flush(self, streams: Iterable[Stream]) -> Any:
        """`Stream.flush` for each of them, in one call. Each output is a list."""
        engine, streams = self._engine, self._own(streams)
        states, device = [stream._current() for stream in streams], streams[0]._device if streams else None
        return engine.feed(states, engine.no_frames(len(states)), True, Grouping.LISTED, device)

    def warm_up(self, chunks: Any, *others: Any) -> None:
        """Feeds new streams once. On a GPU it also captures the graphs for any fewer or shorter chunks."""
        engine, streams = self._engine, [self.open() for _ in range(len(chunks))]
        self.feed(streams, chunks, *others)
        if streams and isinstance(engine.backend, PortableStreams):
            engine.backend.warm_up(engine.read([chunks, *others], len(streams)).chunks())

    def _own(self, streams: Iterable[Stream]) -> list[Stream]:
        if not isinstance(streams, Iterable):
            raise TypeError(f"streams must be a list of streams, not {type(streams).__name__}")
        listed = list(streams)
        for number, stream in enumerate(listed):
            if not isinstance(stream, Stream):
                raise TypeError(f"item {number} of streams is a {type(stream).__name__}, not a Stream")
            if stream._engine is not self._engine:
                raise ValueError(f"stream {number} is of another streamer, or was opened before refresh()")
        if len(set(listed)) < len(listed):
            raise ValueError("a stream is listed twice")
        return listed

    def to(self, device: Any) -> Self:
        """Moves to "cpu" or "cuda". Open streams follow."""
        before = self._model.engine.placement
        super().to(device_for_streams(device))
        if self._model.engine.placement is not before:
            self._engine.follow_model()
        return self

    def refresh(self) -> None:
        """Takes the model's weights again. Streams that are open keep the old ones."""
        super().refresh()
        self._engine = StreamEngine(self._model)
