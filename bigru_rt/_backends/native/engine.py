"""The backend interface over the extension. Requests are timed in microseconds, so it stays thin."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..._plan.graph import Plan
from ..interface import Batch, Cause, Decoded, Fault, Finish, Hypothesis, Ragged, Request
from .assembly import assemble
from .extension import extension, instruction_set
from .program import PRECISIONS

_MOST_STEPS = 2**63 - 1


class Cost(NamedTuple):
    """Bytes of packed weights."""

    total_bytes: int
    step_bytes: int  # read by a step with a dense output layer
    screened_step_bytes: int  # read by a screened step before it rescores; 0 where there is no screen


class Draws(NamedTuple):
    """Counts since the engine was built."""

    dense: int
    screened: int
    rescored: int  # tokens that the screened draws scored in float32, beyond their top k


def faults_from(found: list[tuple[int, int, str]]) -> list[Fault]:
    return [Fault(row, Cause(cause), detail) for row, cause, detail in found]


def _decoded(fields: tuple[Any, ...]) -> Decoded:
    return Decoded._make((*fields[:-1], faults_from(fields[-1])) if fields[-1] else fields)


class NativeDecoding:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def run(self, steps: int) -> Decoded:
        return _decoded(self._stream.run(min(steps, _MOST_STEPS)))


class NativeRows:
    def __init__(self, state: Any) -> None:
        self._state = state

    def __len__(self) -> int:
        return len(self._state)

    def step(self, tokens: np.ndarray) -> tuple[np.ndarray, list[Fault]]:
        scores, faults = self._state.step(tokens)
        return scores, faults and faults_from(faults)

    def feed(self, tokens: Ragged) -> list[Fault]:
        return faults_from(self._state.feed(tokens))

    def score(self, tokens: Ragged, targets: Ragged) -> tuple[np.ndarray, list[Fault]]:
        logprobs, faults = self._state.score(tokens, targets)
        return logprobs, faults_from(faults)

    def select(self, rows: np.ndarray) -> NativeRows:
        return NativeRows(self._state.select(rows))

    def decode(self, request: Request) -> NativeDecoding:
        return NativeDecoding(extension().Stream(self._state, request))

    def beam_search(
        self, request: Request, beams: int, length_penalty: float
    ) -> tuple[list[list[Hypothesis]], list[Fault]]:
        rows, faults = self._state.beam_search(request, beams, length_penalty)
        found = [[Hypothesis(ids, logs, score, Finish(end)) for ids, logs, score, end in row] for row in rows]
        return found, faults_from(faults)

    def read_slots(self) -> list[list[np.ndarray] | None]:
        return self._state.read_slots()

    def write_slots(self, slots: list[list[np.ndarray] | None]) -> None:
        self._state.write_slots(slots)


class NativeEngine:
    """Keeps the plan's constants by reference: they must not change."""

    def __init__(self, plan: Plan, threads: int, precision: str = "float32") -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        self.threads, self.precision, self.instruction_set = threads, precision, instruction_set()
        self._model = extension().Model(
            assemble(plan), self.instruction_set, threads, PRECISIONS.index(precision)
        )

    def describe(self) -> list[str]:
        cost, threads = self.cost(), f"{self.threads} thread{'s' * (self.threads != 1)}"
        lines = [
            f"native CPU engine: {self.instruction_set}, {threads}, {self.precision} weights "
            f"({cost.total_bytes / 1e6:.2f} MB packed)"
        ]
        if cost.screened_step_bytes:
            lines.append(
                "greedy and top-k draws screen the output layer exactly: a step reads "
                f"{cost.screened_step_bytes / 1e6:.2f} MB of weights instead of {cost.step_bytes / 1e6:.2f}"
            )
        return lines

    def cost(self) -> Cost:
        return Cost(*self._model.cost())

    def draws(self) -> Draws:
        return Draws(*self._model.draws())

    def forward(self, batch: Batch) -> tuple[list[np.ndarray | list[np.ndarray]], list[Fault]]:
        outputs, faults = self._model.forward(batch)
        return outputs, faults and faults_from(faults)

    def prefill(self, batch: Batch) -> tuple[NativeRows, list[Fault]]:
        state, faults = self._model.prefill(batch)
        return NativeRows(state), faults_from(faults)

    def generate(self, batch: Batch, request: Request) -> Decoded:
        return _decoded(self._model.generate(batch, request))

    def read_request(self, request: Request) -> Any:
        """The request in the form that `repeat` takes, which suits any native engine."""
        return extension().ReadRequest(request)

    def repeat(self, request: Any, symbols: np.ndarray, ids: np.ndarray, seed: int | None) -> Decoded | None:
        """`generate` on one input, with the seed replaced if one is given. None if a row has a fault."""
        fields = self._model.repeat(request, symbols, ids, seed)
        return None if fields[-1] else tuple.__new__(Decoded, fields)
