"""An engine that has no faults: each row gets the model's result, or the call raises."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .._backends.interface import (
    Batch,
    Cause,
    Column,
    Decoded,
    Engine,
    Fault,
    History,
    PreparesShapes,
    Request,
    Slots,
)
from .._errors import StrictError, warn
from .._exit import pause_if_exiting
from .._locks import ProcessLock
from .._oom import is_out_of_memory, raise_if_host_memory
from .._plan.graph import Plan
from .._plan.optimise import optimise
from .._signature import Signature
from . import placement as placing
from .faults import Given, raise_errors, reason_of
from .placement import OUT_OF_MEMORY, GpuFailure, Options, Placement
from .session import FallbackSession

if TYPE_CHECKING:
    from .replay import Replay

T = TypeVar("T")
_MISFIT = "another shape than the example's"
_REPLAYED_AT_ONCE = 64
_OF_THE_PLAN = (Cause.GUARD, Cause.SHAPE)  # the other faults are the input's


class FallbackEngine:
    """Without a plan, every row runs in the user's code. Without a replay, a row that needs it raises."""

    def __init__(
        self,
        signature: Signature,
        plan: Plan | None,
        options: Options,
        replay: Replay | None,
        fallback_reasons: Sequence[str],
        branches: Sequence[Plan] = (),
    ) -> None:
        """`branches` are further plans, not optimised yet, for the rows that fail a guard of `plan`."""
        self.branches, self._optimised = branches, dict[int, Plan]()
        self.signature, self.plan, self.options, self.replay = signature, plan, options, replay
        self.placement: Placement | None = None
        self.reasons: dict[str, None] = {}  # all that have been warned of, in order
        self._device_reasons: list[str] = []  # those that a move ends
        self._moving = ProcessLock()
        self.refusal = "strict=True" if options.strict else None  # why no row may run in the user's code
        if replay is None:
            self.refusal = "a loaded model does not have the code"
        in_steps = (node.op for each in ((plan, *branches) if plan else ()) for node in each.varying)
        steps_may_fail = plan is None or not {"guard", "host"}.isdisjoint(in_steps)
        self.steps_may_fall_back = steps_may_fail and not self.refusal
        self.move(options.device, fallback_reasons)

    def move(self, device: Any, other_reasons: Sequence[str] = ()) -> None:
        options = replace(self.options, device=device)
        is_there = self.placement and self.placement.device == options.device and not self.placement.resident
        if is_there and not self._device_reasons:
            self.options = options
            return
        placement = placing.place(self.plan, options) if self.plan else None
        reasons = [*other_reasons, *(placement.fallback_reasons if placement else ())]
        refused = [reason for reason in reasons if reason != OUT_OF_MEMORY]
        if refused and options.strict:
            raise StrictError("strict=True, but " + "; ".join(refused))
        with self._moving():
            had_gpu = self.placement is not None and self.placement.device != "cpu"
            self._settle(placement, options)
        if had_gpu:
            placing.release_gpu_memory()
        self.tell(*reasons)

    def _settle(self, placement: Placement | None, options: Options) -> None:
        for reason in self._device_reasons:
            self.reasons.pop(reason, None)
        self._device_reasons = placement.fallback_reasons if placement else []
        self.options = replace(options, device="cpu") if OUT_OF_MEMORY in self._device_reasons else options
        self.placement = placement

    def tell(self, *reasons: str) -> None:
        """One warning, for the reasons that are new."""
        new = [reason for reason in dict.fromkeys(reasons) if reason not in self.reasons]
        self.reasons.update(dict.fromkeys(new))
        if new:
            warn(f"falling back: {'; '.join(new)}. The results are the same, but slower. See explain()")

    def tell_replayed(self, faults: Sequence[Fault], batch: Batch) -> None:
        """Call once the model has accepted the rows: a bad input deserves its error, not a warning."""
        reasons = [*map(reason_of, faults)]
        if batch.misfit and not any(reason.startswith(_MISFIT) for reason in list(self.reasons)):
            reasons.append(f"{_MISFIT} ({batch.misfit})")
        if reasons:
            self.tell(*reasons)

    def run(self, work: Callable[[Placement], T]) -> T:
        """Does the work where the model is, or if the GPU has no room for it, on the CPU from now on."""
        while True:
            pause_if_exiting()
            placement = self.placement
            assert placement is not None
            try:
                return work(placement)
            except GpuFailure as failure:
                reason = str(failure)
            except RuntimeError as error:
                raise_if_host_memory(error)
                if not placement.is_gpu or not is_out_of_memory(error):
                    raise
                reason = OUT_OF_MEMORY
            # Out here the traceback is gone, and with it the failed call's tensors.
            reasons = self._leave_gpu(placement, reason)
            del placement
            placing.release_gpu_memory()
            self.tell(*reasons)

    def _leave_gpu(self, failed: Placement, reason: str) -> list[str]:
        assert self.plan is not None
        with self._moving():
            if self.placement is not failed:  # another thread was first
                return []
            placement = placing.on_cpu_because(reason, self.plan, self.options)
            self._settle(placement, self.options)
            return placement.fallback_reasons

    @property
    def chunk_rows(self) -> int:
        """How many rows to work on at once, so that memory does not grow with the batch."""
        return self.placement.chunk_rows if self.placement else _REPLAYED_AT_ONCE

    def takes(self, batch: Batch) -> bool:
        """Whether the plan can be tried on it."""
        return self.placement is not None and batch.misfit is None

    def warm_up(self, batch: Batch, request: Request | None) -> None:
        def prepare(placement: Placement) -> None:
            for branch in range(1 + len(self.branches)):
                if isinstance(engine := self.engine_of(placement, branch), PreparesShapes):
                    for rows, chunk in batch.chunks(placement.chunk_rows):
                        engine.warm_up(chunk, request and request.select(rows))

        if self.takes(batch):
            self.run(prepare)

    def lost_rows(self, faults: list[Fault], batch: Batch, given: Given | None = None) -> np.ndarray:
        """The rows that the user's code must take over. Raises if it may not, or for a bad input."""
        raise_errors(faults, batch, self.signature, given, self.refusal)
        return np.unique([fault.row for fault in faults])

    def engine_of(self, placement: Placement, branch: int) -> Engine:
        """Branch 0 is the plan. The others take time and memory only once a row needs them."""
        if not branch:
            return placement.engine
        if branch not in self._optimised:
            self._optimised.setdefault(branch, optimise(self.branches[branch - 1]))
        return placement.engine_for(self._optimised[branch], self.options)

    def try_branches(
        self,
        faults: list[Fault],
        attempt: Callable[[int, np.ndarray, Placement], list[Fault]],
    ) -> list[Fault]:
        """Gives the rows that the plan has faulted to each further plan in turn, by way of `attempt`.

        Returns the faults of the rows that none takes: for each, from the plan in which it got furthest.
        """
        furthest = {fault.row: (_progress(self.plan, fault), fault) for fault in reversed(faults)}
        for branch, plan in enumerate(self.branches, 1):
            rows = np.array(sorted(row for row, (_, x) in furthest.items() if x.cause in _OF_THE_PLAN))
            if not len(rows):
                break
            before = [furthest.pop(row) for row in rows.tolist()]
            for fault in self.run(functools.partial(attempt, branch, rows)):
                now = _progress(plan, fault), fault._replace(row=int(rows[fault.row]))
                furthest[now[1].row] = max(before[fault.row], now, key=lambda pair: pair[0])
        return [furthest[row][1] for row in sorted(furthest)]

    def forward(self, batch: Batch) -> list[Column]:
        """For each output and row, what the model gives a batch of that row alone."""
        if batch.is_one_chunk(self.chunk_rows):
            return self._forward_chunk(batch)
        pieces = [self._forward_chunk(chunk) for _, chunk in batch.chunks(self.chunk_rows)]
        return [_concatenated(column) for column in zip(*pieces)]

    def _forward_chunk(self, batch: Batch) -> list[Column]:
        if not self.takes(batch):
            return self._replayed_forward(batch, [])
        outputs, faults = self.run(lambda placement: placement.forward(batch))
        if not faults:
            return outputs
        columns = [list(output) for output in outputs]

        def fill(rows: np.ndarray, results: list[Column]) -> None:
            for column, result in zip(columns, results):
                for row, value in zip(rows, result):
                    column[row] = value

        def attempt(branch: int, rows: np.ndarray, placement: Placement) -> list[Fault]:
            results, faults = self.engine_of(placement, branch).forward(batch.select(rows))
            fill(rows, results)
            return faults

        if faults := self.try_branches(faults, attempt):
            lost = self.lost_rows(faults, batch)
            fill(lost, self._replayed_forward(batch.select(lost), faults))
        return [*columns]

    def _replayed_forward(self, batch: Batch, faults: list[Fault]) -> list[Column]:
        assert self.replay is not None
        outputs = self.replay.forward(batch)
        self.tell_replayed(faults, batch)
        return outputs

    def prefill(
        self, batch: Batch, histories: list[History] | None = None, slots: list[Slots] | None = None
    ) -> FallbackSession:
        """Runs the start, and restores the rows if they were saved. The batch must not change afterwards."""
        return FallbackSession.started(self, batch, histories, slots)

    def generate(self, batch: Batch, request: Request) -> Decoded:
        if len(batch.symbols) != 1 and not batch.is_one_chunk(self.chunk_rows):
            chunks = batch.chunks(self.chunk_rows)
            pieces = [(rows, self.generate(chunk, request.select(rows))) for rows, chunk in chunks]
            return Decoded.joined(len(batch), pieces, request)
        if self.placement is None or batch.misfit:
            return self._generate_again(batch, request, [])
        decoded = self.run(lambda placement: placement.generate(batch, request))
        if not decoded.faults:
            return decoded
        pieces = [(np.arange(len(batch)), _without_faulted(decoded))]

        def attempt(branch: int, rows: np.ndarray, placement: Placement) -> list[Fault]:
            piece = self.engine_of(placement, branch).generate(batch.select(rows), request.select(rows))
            pieces.append((rows, _without_faulted(piece)))
            return piece.faults

        if faults := self.try_branches(decoded.faults, attempt):
            lost = np.unique([fault.row for fault in faults])
            pieces.append((lost, self._generate_again(batch.select(lost), request.select(lost), faults)))
        return Decoded.joined(len(batch), pieces, request)

    def _generate_again(self, batch: Batch, request: Request, faults: list[Fault]) -> Decoded:
        may_replay = not self.refusal and all(fault.cause in _OF_THE_PLAN for fault in faults)
        if self.replay and may_replay and (decoded := self.replay.generate(batch, request)):
            self.tell_replayed(faults, batch)
            return decoded
        # A session runs the start and the steps apart, so it can tell whose fault it is.
        session = self.prefill(batch)
        session.begin(request)
        return session.decode()


def _progress(plan: Plan | None, fault: Fault) -> float:
    """How many of the start's guards a row has passed."""
    reasons = [effect.attrs.get("reason") for effect in plan.effects] if plan else []
    if fault.cause == Cause.SHAPE:
        return -1
    return reasons.index(fault.detail) if fault.cause == Cause.GUARD and fault.detail in reasons else math.inf


def _without_faulted(decoded: Decoded) -> Decoded:
    decoded.lengths[[fault.row for fault in decoded.faults]] = 0
    return decoded


def _concatenated(pieces: Sequence[Column]) -> Column:
    shapes = {piece.shape[1:] if isinstance(piece, np.ndarray) else None for piece in pieces}
    if len(shapes) == 1 and None not in shapes:
        return np.concatenate(pieces)
    return [row for piece in pieces for row in piece]
