"""Frame streams on any backend, as forward passes. `csrc/session/stream.cpp` is the native form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..._backends.interface import Batch, Cause, Column, Fault, Fed, Frames, PreparesShapes
from ..._fallback import FallbackEngine
from ..._fallback.placement import Placement
from ..._plan.graph import Plan
from ..._plan.streaming import END_UNKNOWN, FramePlan

Slots = list[np.ndarray]


class PortableStream:
    """One signal's state. Its arrays are replaced, and never written."""

    def __init__(self, owner: PortableStreams) -> None:
        self.owner = owner
        self.reset()

    def reset(self) -> None:
        timing = self.owner.frames.timing
        self.fed, self.slots = 0, self.owner.fresh_slots
        self.waiting = np.zeros((timing.lead, timing.input_width), np.float32)  # frames short of a step

    def fork(self) -> PortableStream:
        other = PortableStream(self.owner)
        other.fed, other.slots, other.waiting = self.fed, self.slots, self.waiting
        return other

    def save(self) -> tuple[int, np.ndarray]:
        waiting = _padded(self.waiting, self.owner.frames.timing.hop - 1)
        return self.fed, np.concatenate([x.ravel() for x in (*self.slots, waiting)])

    def restore(self, fed: int, floats: np.ndarray) -> None:
        timing, shapes = self.owner.frames.timing, self.owner.frames.slot_shapes
        *slots, waiting = np.split(floats, np.cumsum([*map(math.prod, shapes)]))
        waiting = waiting.reshape(timing.hop - 1, timing.input_width)[: (fed + timing.lead) % timing.hop]
        self.fed, self.slots, self.waiting = fed, [*map(np.reshape, slots, shapes)], waiting


def _padded(frames: np.ndarray, count: int) -> np.ndarray:
    return np.pad(frames, ((0, count - len(frames)), (0, 0)))


@dataclass
class _Progress:
    """One stream, in the midst of a call."""

    slots: Slots
    unread: np.ndarray  # the frames from those of the next step on
    fed: int  # by the end of the call
    step: int
    end: int  # the step after the last
    results: list[np.ndarray]


class PortableStreams:
    def __init__(self, frames: FramePlan, engine: FallbackEngine, is_exact: bool = False) -> None:
        self.frames, self._engine, self._is_exact = frames, engine, is_exact

    @property
    def _run(self) -> Plan:
        return self.frames.exact_run if self._is_exact else self.frames.steady_run

    @cached_property
    def fresh_slots(self) -> Slots:
        """The steps before the first frame work through the padding that the model puts before its signal."""
        timing, plan = self.frames.timing, replace(self.frames.edge, effects=())
        slots = [np.zeros(shape, np.float32) for shape in self.frames.slot_shapes]
        for step in range(timing.first_step, 0):
            given = [np.zeros((timing.hop, timing.input_width)), np.array([step, END_UNKNOWN]), *slots]
            outputs, faults = self._forward(plan, Batch(np.empty((1, 0), np.int64), [x[None] for x in given]))
            if faults:
                raise ValueError("the model fails on its own padding")
            slots = [*(np.asarray(column[0]) for column in outputs[1:-1]), slots[-1]]
        return slots

    def open(self) -> PortableStream:
        return PortableStream(self)

    def feed(self, states: Sequence[PortableStream], frames: Frames, ends: bool) -> Fed:
        """After a fault, all streams are as they were."""
        timing, chunks = self.frames.timing, frames.chunks()
        faults = [Fault(row, Cause.NAN) for row, chunk in enumerate(chunks) if not np.isfinite(chunk).all()]
        rows = [self._begun(state, chunk, ends) for state, chunk in zip(states, chunks)]
        while not faults and any(row.step < row.end for row in rows):
            faults = self._advance(rows, steady=False) or self._advance(rows, steady=True)
        if faults:
            return Frames(np.empty(0), []), np.empty(0), faults
        outputs = []
        for state, row in zip(states, rows):
            first = timing.steps_after(state.fed) * timing.rate - timing.lag  # the place of the first result
            last = timing.given_in_all(row.fed) if ends else timing.given_after(row.fed)
            results = np.concatenate([np.empty((0, timing.output_width), np.float32), *row.results])
            outputs.append(results[timing.given_after(state.fed) - first : last - first])
        for state, row in zip(states, rows):
            state.fed, state.slots, state.waiting = row.fed, row.slots, row.unread.copy()
            if ends:
                state.reset()
        return (
            Frames(np.concatenate(outputs), [*map(len, outputs)]),
            np.array([row.slots[-1] for row in rows]),
            [],
        )

    def warm_up(self, chunks: Sequence[np.ndarray]) -> None:
        """Prepares an engine for as many streams or fewer, with chunks as long or shorter."""
        timing, longest, options = self.frames.timing, max(chunks, key=len), self._engine.options
        most_steps = len(longest) // timing.hop + 1

        def prepare(placement: Placement) -> None:
            for plan, steps in ((self.frames.edge, 1), (self._run, most_steps)):
                if isinstance(engine := placement.engine_for(plan, options), PreparesShapes):
                    frames = np.resize(longest, (steps * timing.hop, timing.input_width))
                    row = (frames, np.array([timing.steady_step, END_UNKNOWN]), *self.fresh_slots)
                    symbols = np.full((len(chunks), plan.input_symbols), steps, np.int64)
                    engine.warm_up(Batch(symbols, [np.stack([x] * len(chunks)) for x in row]), None)

        self._engine.run(prepare)

    def _begun(self, state: PortableStream, chunk: np.ndarray, ends: bool) -> _Progress:
        timing, fed = self.frames.timing, state.fed + len(chunk)
        end = timing.steps_in_all(fed) if ends else timing.steps_after(fed)
        unread = np.concatenate([state.waiting, chunk])
        return _Progress(state.slots, unread, fed, timing.steps_after(state.fed), end, [])

    def _advance(self, rows: list[_Progress], steady: bool) -> list[Fault]:
        """Takes all the steady steps that are due, or else one edge step where one is due."""
        timing = self.frames.timing
        numbers = [
            number
            for number, row in enumerate(rows)
            if row.step < row.end
            and steady == (row.step >= timing.steady_step and len(row.unread) >= timing.hop)
        ]
        if not numbers:
            return []
        running = [rows[number] for number in numbers]
        counts = [len(row.unread) // timing.hop if steady else 1 for row in running]
        frames = [_padded(row.unread[: n * timing.hop], n * timing.hop) for row, n in zip(running, counts)]
        clocks = [
            (row.step, END_UNKNOWN if len(row.unread) >= timing.hop else row.fed - row.step * timing.hop)
            for row in running
        ]
        slots = map(np.stack, zip(*(row.slots for row in running)))
        symbols = np.array(counts, np.int64)[:, None] if steady else np.empty((len(running), 0), np.int64)
        batch = Batch(symbols, [frames, np.array(clocks, np.float32), *slots])
        outputs, faults = self._forward(self._run if steady else self.frames.edge, batch)
        if faults:
            return [fault._replace(row=numbers[fault.row]) for fault in faults]
        for row, count, (result, *updates) in zip(running, counts, zip(*outputs)):
            row.results.append(result.reshape(count * timing.rate, timing.output_width))
            row.slots, row.unread = [*map(np.array, updates)], row.unread[count * timing.hop :]
            row.step += count
        return []

    def _forward(self, plan: Plan, batch: Batch) -> tuple[list[Column], list[Fault]]:
        options = self._engine.options
        return self._engine.run(lambda placement: placement.engine_for(plan, options).forward(batch))
