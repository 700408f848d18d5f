"""What the streams of one compiled model share: where they run, and how a call is read and answered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..._backends.interface import Cause, Fault, Frames
from ..._backends.native import NativeEngine
from ..._backends.native.streams import NativeStreams
from ..._errors import StrictError
from ..._fallback.faults import reason_of
from ..._files import fingerprint
from ..._nests import leaves, map_nest
from ..._signature import OutputSpec
from ..arrays import CPU, is_tensor, like
from ..model import CompiledModel
from .frames import as_frames, read_column
from .long_chunks import LongChunks
from .outputs import Grouping, StreamOutput
from .portable import PortableStreams


def _never(state: object, chunk: object) -> None:
    """The quick way, for a model that has none."""


class StreamEngine:
    def __init__(self, model: CompiledModel) -> None:
        self.model, self.plan = model, model.frame_plan
        found = leaves(model.signature.outputs, "", objects=True)
        specs = (leaf for _, leaf in found if isinstance(leaf, OutputSpec))
        self._outputs = {spec.index: StreamOutput(spec, self.plan.outputs[spec.index]) for spec in specs}
        self.backend: NativeStreams | PortableStreams
        self.follow_model()

    def follow_model(self) -> None:
        """Runs where the model is now."""
        model, timing, (given, *others) = self.model, self.plan.timing, self.plan.inputs
        engine = model.engine.placement and model.engine.placement.engine
        self.feed_one = self.feed_stacked = _never
        if not isinstance(engine, NativeEngine):
            self.backend = PortableStreams(self.plan, model.engine)
            self._feed = self.backend.feed
            return
        frame = self._plain_output.frame if self._plain_output else (timing.output_width,)
        takes_arrays = not others and given.time_axis == 0 and model.signature.inputs[0].is_float
        self.backend = NativeStreams(
            self.plan, engine, given.shape if takes_arrays else (timing.input_width,), frame
        )
        self._feed = LongChunks(self.backend, PortableStreams(self.plan, model.engine, is_exact=True)).feed
        if takes_arrays and all(output.time_axis is not None for output in self._outputs.values()):
            self.feed_one, self.feed_stacked = self.backend.feed_one, self.backend.feed_stacked

    @cached_property
    def _plain_output(self) -> StreamOutput | None:
        """The model's output, if it is one float32 tensor with its time first."""
        spec = self.model.signature.outputs
        output = self._outputs[spec.index] if isinstance(spec, OutputSpec) else None
        return output if output and spec.dtype == "float32" and output.time_axis == 0 else None

    def quickly(self, quick_way: Callable[[Any, Any], np.ndarray | None], streams: Any, chunk: Any) -> Any:
        """The model's outputs from `feed_one` or `feed_stacked`; or None, and nothing has changed."""
        device = None
        if type(chunk) is not np.ndarray and is_tensor(chunk):
            try:
                chunk, device = chunk.numpy(), CPU
            except (TypeError, RuntimeError):  # it is on a GPU, needs a gradient, or has no NumPy dtype
                return None
        frames = quick_way(streams, chunk)
        if frames is None:
            return None
        if self._plain_output:
            return frames if device is None else like(frames, device)
        return self._nest(lambda output: output.arranged(frames, frames.shape[:-1], device))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint.of_stream(self.model.fingerprint(2), self.plan)

    def restored(self, fed: int, floats: np.ndarray) -> Any:
        state = self.backend.open()
        state.restore(fed, floats)
        return state

    def read(self, inputs: Sequence[Any], streams: int) -> Frames:
        """Each input is stacked, or a list with a chunk for each stream."""
        specs = self.model.signature.inputs
        if len(inputs) != len(specs):
            names = ", ".join(spec.name for spec in specs)
            raise TypeError(f"the model takes {len(specs)} input(s) ({names}), but {len(inputs)} were given")
        columns = [*map(read_column, inputs, specs, self.plan.inputs)]
        for column, spec in zip(columns, specs):
            if len(column) != streams:
                raise ValueError(f"there are {streams} streams, but {spec.name} has {len(column)} chunks")
        return as_frames(columns, self.plan) if streams else self.no_frames(0)

    def no_frames(self, streams: int) -> Frames:
        return Frames(np.empty((0, self.plan.timing.input_width), np.float32), [0] * streams)

    def feed(self, states: Sequence[Any], frames: Frames, ends: bool, grouping: Grouping, device: Any) -> Any:
        """The model's nest of outputs."""
        if not states:
            return self._nest(lambda output: [])
        outputs, summaries, faults = self._feed(states, frames, ends)
        if faults:
            raise _error(faults[0], len(states))
        return self._nest(lambda output: output.of(outputs, summaries, grouping, device))

    def _nest(self, value_of: Callable[[StreamOutput], Any]) -> Any:
        def filled(leaf: Any) -> Any:
            return value_of(self._outputs[leaf.index]) if isinstance(leaf, OutputSpec) else leaf

        nest = self.model.signature.outputs
        if type(nest) is tuple and all(type(leaf) is OutputSpec for leaf in nest):  # usual, and much quicker
            return tuple(map(filled, nest))
        return map_nest(nest, filled, {}, objects=True)


def _error(fault: Fault, streams: int) -> ValueError:
    chunk = "the chunk" if streams == 1 else f"chunk {fault.row}"
    if fault.cause == Cause.NAN:
        return ValueError(f"{chunk} holds NaN or a value that is infinite in float32")
    if fault.cause == Cause.INDEX:
        return ValueError(f"{chunk}: index {fault.value:.0f} is outside [0, {fault.size})")
    return StrictError(f"{chunk} cannot be streamed, because of {reason_of(fault)}")
