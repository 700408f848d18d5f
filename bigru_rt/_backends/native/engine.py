"""The backend interface over the extension. Requests are timed in microseconds, so it stays thin."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._plan.deferred import Deferred, defer_unscaled
from ..._plan.graph import Node, Plan
from ..._plan.interning import COMPARED_BY_CONTENT
from ..interface import (
    ENDLESS,
    SEEN,
    Batch,
    Cause,
    Column,
    Decoded,
    Fault,
    Finish,
    History,
    Hypothesis,
    Ragged,
    Request,
    Session,
    Slots,
)
from .assembly import assemble
from .extension import extension, instruction_set
from .program import PRECISIONS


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


def faults_from(found: list[tuple[Any, ...]]) -> list[Fault]:
    return [Fault(row, Cause(cause), *details) for row, cause, *details in found]


def decoded_from(fields: tuple[Any, ...]) -> Decoded:
    return Decoded._make((*fields[:-1], faults_from(fields[-1])) if fields[-1] else fields)


def hypotheses_from(rows: list[list[tuple[Any, ...]]]) -> list[list[Hypothesis]]:
    return [[Hypothesis(ids, logs, score, Finish(end)) for ids, logs, score, end in row] for row in rows]


class NativeSession(Session):
    def __init__(self, session: Any) -> None:
        self._session = session

    def __len__(self) -> int:
        return len(self._session)

    def append(self, tokens: Ragged, bos_id: int | None = None) -> None:
        self._session.append(tokens, bos_id)

    def feed(self, spared: int = 0) -> list[Fault]:
        return faults_from(self._session.feed(spared))

    def scores(self) -> tuple[np.ndarray, list[Fault]]:
        scores, faults = self._session.scores()
        return scores, faults and faults_from(faults)

    def score(self, targets: Ragged) -> tuple[np.ndarray, list[Fault]]:
        logprobs, faults = self._session.score(targets)
        return logprobs, faults_from(faults)

    def begin(self, request: Request) -> None:
        self._session.begin(request)

    def decode(self, steps: int = ENDLESS) -> Decoded:
        return decoded_from(self._session.decode(steps))

    def beam_search(self) -> tuple[list[list[Hypothesis]], list[Fault]]:
        rows, faults = self._session.beam_search()
        return hypotheses_from(rows), faults_from(faults)

    def fork(self, rows: np.ndarray | None = None) -> NativeSession:
        return NativeSession(self._session.fork(rows))

    def histories(self) -> list[History]:
        return [*map(History._make, self._session.histories(SEEN))]

    def slots(self) -> list[Slots]:
        return self._session.slots()

    def restore(self, histories: Sequence[History], slots: Sequence[Slots]) -> None:
        self._session.restore(histories, slots)


class NativeEngine:
    """Keeps the plan's constants by reference: they must not change."""

    def __init__(self, plan: Plan, threads: int, precision: str = "float32") -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        self.threads, self.precision, self.instruction_set = threads, precision, instruction_set()
        self._model = extension().Model(
            assemble(plan), self.instruction_set, threads, PRECISIONS.index(precision)
        )
        self.generate_ids = self._model.generate_ids  # called directly, to spare a frame

    def take_over_weights(self, *plans: Plan) -> None:
        """Frees the plans' arrays that this engine has exact copies of. The plans get them back on demand."""
        self._defer([node for plan in plans for node in plan.nodes if node.op == "const"])
        extension().return_free_memory()

    def _defer(self, constants: list[Node]) -> None:
        released = {
            id(array): (array, Deferred(partial(self._model.recover_constant, number)))
            for number, array in self._model.release_constants().items()
            if array.size > COMPARED_BY_CONTENT
        }
        arrays = {id(node["value"]): node["value"] for node in constants}
        deferred = {key: held for key, (_, held) in released.items()}
        for key in arrays.keys() - released.keys():
            attempts = (defer_unscaled(arrays[key], *each) for each in released.values())
            if found := next(filter(None, attempts), None):
                deferred[key] = found
        for node in constants:
            node.attrs["value"] = deferred.get(id(node.attrs["value"]), node.attrs["value"])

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

    def forward(self, batch: Batch) -> tuple[list[Column], list[Fault]]:
        outputs, faults = self._model.forward(batch)
        return outputs, faults and faults_from(faults)

    def prefill(self, batch: Batch, keep_tokens: bool = False) -> tuple[NativeSession, list[Fault]]:
        session = extension().Session(self._model, batch, keep_tokens)
        return NativeSession(session), faults_from(session.take_faults())

    def generate(self, batch: Batch, request: Request) -> Decoded:
        return decoded_from(self._model.generate(batch, request))

    def batcher(self, max_rows: int, histogram_bounds: Sequence[float]) -> Any:
        """A `_native.Batcher`, whose threads the caller provides."""
        return extension().Batcher(self._model, max_rows, histogram_bounds)
