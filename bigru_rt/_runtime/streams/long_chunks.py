"""Takes a long chunk in one forward pass, which reads each weight and moves each history only once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..._backends.interface import Fed, Frames
from ..._backends.native.streams import NativeStreams
from .portable import PortableStreams

_MOST_STREAMS = 8  # more than these share the weights anyway
_STEPS_COMPARED = 40


class LongChunks:
    def __init__(self, by_step: NativeStreams, at_once: PortableStreams) -> None:
        self._by_step, self._at_once = by_step, at_once

    @cached_property
    def _gives_the_same_bits(self) -> bool:
        """Not where the two ways add in another order, as they do for a mean of the whole signal."""
        timing = self._at_once.frames.timing
        shape = ((timing.steady_step + _STEPS_COMPARED) * timing.hop, timing.input_width)
        chunk = np.random.default_rng(0).random(shape, np.float32) * 2  # which are valid ids too
        results = []
        for streams in (self._by_step, self._at_once):
            state: Any = streams.open()
            outputs, _, faults = streams.feed([state], Frames(chunk, [len(chunk)]), False)
            if faults:
                return False
            results.append(outputs.values.tobytes() + state.save()[1].tobytes())
        return results[0] == results[1]

    def feed(self, states: Sequence[Any], frames: Frames, ends: bool) -> Fed:
        is_long = len(states) <= _MOST_STREAMS and max(frames.lengths) >= self._by_step.long_chunk
        if is_long and self._gives_the_same_bits:
            copies = [self._at_once.open() for _ in states]
            for copy, state in zip(copies, states):
                copy.restore(*state.save())
            outputs, summaries, faults = self._at_once.feed(copies, frames, ends)
            if not faults:
                for state, saved in zip(states, [copy.save() for copy in copies]):
                    state.restore(*saved)
                return outputs, summaries, []
        return self._by_step.feed(states, frames, ends)
