"""What the streams of one compiled model share: where they run, and how a call is read and answered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..._backends.interface import Cause, Fault
from ..._backends.native import NativeEngine
from ..._backends.native.streams import NativeStreams
from ..._errors import StrictError
from ..._fallback.faults import reason_of
from ..._files import fingerprint
from ..._nests import map_nest
from ..._signature import OutputSpec
from ..arrays import CPU, is_tensor, like
from ..forward import each_row
from ..model import CompiledModel
from .frames import as_frames, plain_frames, read_chunk, split_frames
from .long_chunks import LongChunks
from .portable import PortableStreams


def _never(state: object, chunk: object) -> None:
    """The quick way, for a model that has none."""


class StreamEngine:
    """`feed_one` and `feed_stacked` are the quick ways. They give None where `feed` is needed."""

    def __init__(self, model: CompiledModel) -> None:
        self.model, self.plan = model, model.frame_plan
        self.backend: NativeStreams | PortableStreams
        self.follow_model()

    def follow_model(self) -> None:
        """Runs where the model is now."""
        model, timing = self.model, self.plan.timing
        engine = model.engine.placement and model.engine.placement.engine
        self.feed_one = self.feed_stacked = _never
        if not isinstance(engine, NativeEngine):
            self.backend = PortableStreams(self.plan, model.engine)
            self._feed = self.backend.feed
            return
        shapes = plain_frames(model.signature, self.plan)
        self.backend = NativeStreams(
            self.plan, engine, *shapes or ((timing.input_width,), (timing.output_width,))
        )
        self._feed = LongChunks(self.backend, PortableStreams(self.plan, model.engine, is_exact=True)).feed
        if shapes:
            self.feed_one, self.feed_stacked = self.backend.feed_one, self.backend.feed_stacked

    @staticmethod
    def on_tensor(quick_way: Callable[[Any, Any], np.ndarray | None], streams: Any, chunk: Any) -> Any:
        if not is_tensor(chunk):
            return None
        try:
            array = chunk.numpy()
        except (TypeError, RuntimeError):  # it is on a GPU, needs a gradient, or has no NumPy dtype
            return None
        result = quick_way(streams, array)
        return None if result is None else like(result, CPU)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint.of_stream(self.model.fingerprint(2), self.plan)

    def restored(self, fed: int, floats: np.ndarray) -> Any:
        state = self.backend.open()
        state.restore(fed, floats)
        return state

    def _check_count(self, inputs: Sequence[Any]) -> None:
        specs = self.model.signature.inputs
        if len(inputs) != len(specs):
            names = ", ".join(spec.name for spec in specs)
            raise TypeError(f"the model takes {len(specs)} input(s) ({names}), but {len(inputs)} were given")

    def read_one(self, inputs: Sequence[Any]) -> np.ndarray:
        self._check_count(inputs)
        return as_frames([*map(read_chunk, inputs, self.model.signature.inputs, self.plan.inputs)], self.plan)

    def read_many(self, inputs: Sequence[Any], count: int) -> list[np.ndarray]:
        self._check_count(inputs)
        columns = []
        for value, spec, field in zip(inputs, self.model.signature.inputs, self.plan.inputs):
            if isinstance(value, (list, tuple)):
                columns.append([read_chunk(chunk, spec, field) for chunk in value])
            else:
                columns.append([*read_chunk(value, spec, field, stacked=True)])
            if len(columns[-1]) != count:
                raise ValueError(f"there are {count} streams, but {spec.name} has {len(columns[-1])} chunks")
        return [as_frames(row, self.plan) for row in zip(*columns)]

    def no_frames(self) -> np.ndarray:
        return np.empty((0, self.plan.timing.input_width), np.float32)

    def feed(
        self,
        states: Sequence[Any],
        chunks: Sequence[np.ndarray],
        ends: bool,
        device: Any,
        pick: Callable[[Any], Any],
    ) -> Any:
        """The model's nest of outputs. Each is `pick` of an array or list with an entry for each stream."""
        outputs, summaries, faults = self._feed(states, chunks, ends)
        if faults:
            raise _error(faults[0], len(states))
        columns = split_frames(self.plan, outputs, summaries)

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, OutputSpec):
                return leaf
            return pick(each_row(columns[leaf.index], leaf, device) if states else [])

        return map_nest(self.model.signature.outputs, filled, {}, objects=True)


def _error(fault: Fault, streams: int) -> ValueError:
    chunk = "the chunk" if streams == 1 else f"chunk {fault.row}"
    if fault.cause == Cause.NAN:
        return ValueError(f"{chunk} holds NaN or a value that is infinite in float32")
    if fault.cause == Cause.INDEX:
        return ValueError(f"{chunk}: index {fault.value:.0f} is outside [0, {fault.size})")
    return StrictError(f"{chunk} cannot be streamed, because of {reason_of(fault)}")
