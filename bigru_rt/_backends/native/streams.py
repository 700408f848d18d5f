"""Frame streams in the extension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._plan.streaming import FramePlan
from ..interface import Fed, Frames
from .assembly import assemble_stream
from .engine import NativeEngine, faults_from
from .extension import extension
from .program import PRECISIONS


class NativeStreams:
    """Runs as `like` does. `feed_one` and `feed_stacked` take and give arrays with these shapes of frame."""

    def __init__(
        self, frames: FramePlan, like: NativeEngine, input_frame: Sequence[int], output_frame: Sequence[int]
    ) -> None:
        precision = PRECISIONS.index(like.precision)
        model = extension().Model(assemble_stream(frames), like.instruction_set, like.threads, precision)
        self._streamer = extension().Streamer(model, frames.timing, input_frame, output_frame)
        self.long_chunk: int = (
            self._streamer.long_chunk
        )  # in frames; the two quick ways leave such chunks alone
        self.open = self._streamer.open
        self.feed_one, self.feed_stacked = self._streamer.feed_one, self._streamer.feed_stacked

    def feed(self, states: Sequence[Any], frames: Frames, ends: bool) -> Fed:
        values, lengths, summaries, faults = self._streamer.feed(states, *frames, ends)
        return Frames(values, lengths), summaries, faults and faults_from(faults)
