"""A session whose rows may move: to the user's code after a fault, or to the CPU when the GPU is full.

A row's state follows from its inputs and its history. So it moves by starting again elsewhere with all of its
tokens waiting, and the call that was cut short is simply made again there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from .._backends.interface import (
    ENDLESS,
    Batch,
    Decoded,
    Fault,
    History,
    Hypothesis,
    Ragged,
    Request,
    Session,
    Slots,
)
from .._exit import pause_if_exiting
from .._oom import raise_if_host_memory
from .faults import Given
from .placement import Placement

if TYPE_CHECKING:
    from .engine import FallbackEngine

T = TypeVar("T")
Work = Callable[[Session, np.ndarray], tuple[T, list[Fault]]]  # is given some rows, and their places


class Origin(NamedTuple):
    """A row's state when it was restored."""

    slots: Slots
    fed: int  # how many of its history's tokens that state has read


@dataclass(eq=False)
class Part:
    """Some of the rows, in one place. Without a session there, they start when they are next needed."""

    places: np.ndarray  # in the batch, ascending
    histories: list[History] | None = None  # as of the last call, unless `session` has them
    is_replayed: bool = False
    session: Session | None = None  # one on a GPU is held by the placement, so that leaving the GPU frees it
    faults: list[Fault] = field(default_factory=list)  # those that sent it to the user's code
    branch: int = 0  # which of the plans it runs in


class FallbackSession:
    """Has the methods of `interface.Session`, which here return no faults."""

    def __init__(
        self, engine: FallbackEngine, batch: Batch, parts: list[Part], origins: list[Origin] | None
    ) -> None:
        self.batch = batch
        self._engine, self._parts, self._origins = engine, parts, origins
        self._given: Given | None = None
        self._request: Request | None = None
        self._drawn: np.ndarray | int = 0  # by each row, under that request

    @staticmethod
    def started(
        engine: FallbackEngine, batch: Batch, histories: list[History] | None, slots: list[Slots] | None
    ) -> FallbackSession:
        origins = None
        if histories is not None and slots is not None:
            origins = [Origin(saved, len(h.tokens) - h.unfed) for saved, h in zip(slots, histories)]
        parts = [Part(np.arange(len(batch)), histories, not engine.takes(batch))] if len(batch) else []
        session = FallbackSession(engine, batch, parts, origins)
        if engine.branches and parts and engine.takes(batch):
            session._start_in_branches(histories)
        session._call(lambda rows, places: (None, []))
        return session

    def _start_in_branches(self, histories: list[History] | None) -> None:
        """Each row goes to the first plan whose start takes it."""
        engine, parts = self._engine, list[Part]()

        def part_of(places: np.ndarray, **fields: Any) -> Part:
            return Part(places, histories and [histories[place] for place in places], **fields)

        def attempt(branch: int, rows: np.ndarray, placement: Placement) -> list[Fault]:
            session, faults = self._prefilled(placement, Part(rows, branch=branch))
            if len(sound := np.setdiff1d(np.arange(len(rows)), [fault.row for fault in faults])):
                part = part_of(rows[sound], branch=branch)
                _keep(part, self._resumed(session.fork(sound) if faults else session, part), placement)
                parts.append(part)
            return faults

        faults = engine.run(functools.partial(attempt, 0, np.arange(len(self))))
        if faults := engine.try_branches(faults, attempt):
            places = engine.lost_rows(faults, self.batch)
            parts.append(part_of(places, is_replayed=True, faults=faults))
        self._parts = parts

    def __len__(self) -> int:
        return len(self.batch)

    def _call(self, work: Work[T]) -> list[tuple[np.ndarray, T]]:
        """The results by place. A row that has moved is in two of them, and the later one counts."""
        pause_if_exiting()
        results, waiting, self._parts = [], self._parts, []
        for part in waiting:
            if part.session is None and not part.is_replayed:
                result, faults = self._engine.run(lambda placement: self._on_device(placement, part, work))  # noqa: B023
            else:
                result, faults = self._on_host(part, work)
            results.append((part.places, result))
            if isinstance(result, Decoded):
                self._count_drawn(part.places, result)
            if faults:
                waiting.append(self._split(part, faults))
            else:
                self._parts.append(part)
        return results

    def _on_host(self, part: Part, work: Work[T]) -> tuple[T, list[Fault]]:
        try:
            if part.session is not None:
                return work(part.session, part.places)
            assert self._engine.replay is not None
            part.session = self._resumed(self._engine.replay.prefill(self._batch_of(part)), part)
            result = work(part.session, part.places)
        except RuntimeError as error:
            raise_if_host_memory(error)
            raise
        if not result[1]:
            self._engine.tell_replayed(part.faults, self.batch)
        return result

    def _on_device(self, placement: Placement, part: Part, work: Work[T]) -> tuple[T, list[Fault]]:
        """Changes the part only on success, since it may run again after the GPU has run out of memory."""
        session, faults = placement.held.get(part), list[Fault]()
        if session is None:
            session, faults = self._prefilled(placement, part)
            self._resumed(session, part)
        result, new_faults = work(session, part.places)
        _keep(part, session, placement)
        return result, faults + new_faults

    def _prefilled(self, placement: Placement, part: Part) -> tuple[Session, list[Fault]]:
        # Where only the start can fail, a row that falls back has had no token yet.
        keep_tokens = placement.is_gpu or self._engine.steps_may_fall_back
        return self._engine.engine_of(placement, part.branch).prefill(self._batch_of(part), keep_tokens)

    def _batch_of(self, part: Part) -> Batch:
        return self.batch if len(part.places) == len(self) else self.batch.select(part.places)

    def _resumed(self, session: Session, part: Part) -> Session:
        """Gives rows that have just started their histories, and what is left of the request."""
        if part.histories is not None:
            origins = [Origin(None, 0)] * len(part.places)
            if self._origins is not None and not part.is_replayed:
                origins = [self._origins[place] for place in part.places]
            if not all(h.is_whole or origin.slots is not None for h, origin in zip(part.histories, origins)):
                raise ValueError(
                    "a row needs the model's own code, but the tokens that it was fed are not known"
                )
            histories = [
                h._replace(unfed=len(h.tokens) - origin.fed) for h, origin in zip(part.histories, origins)
            ]
            session.restore(histories, [origin.slots for origin in origins])
        if self._request is not None:
            rest = self._request.select(part.places)
            rest.prompt = None
            rest.settings["max_new_tokens"] -= np.broadcast_to(self._drawn, len(self))[part.places]
            session.begin(rest)
        return session

    def _split(self, part: Part, faults: list[Fault]) -> Part:
        """Keeps the part's sound rows, and returns the others as a part for the user's code."""
        given = self._given and Given(
            self._given.name, self._given.tokens and self._given.tokens.select(part.places)
        )
        lost = self._engine.lost_rows(faults, self._batch_of(part), given)
        sound = np.setdiff1d(np.arange(len(part.places)), lost)
        if len(sound):
            self._parts.append(self._forked(part, sound, part.places[sound], goes_on=True))
        histories = _histories(part)
        return Part(part.places[lost], [histories[row] for row in lost], is_replayed=True, faults=faults)

    def _forked(self, part: Part, rows: np.ndarray | None, places: np.ndarray, goes_on: bool = False) -> Part:
        """A copy of some of its rows. One that `goes_on` has the request too."""
        copy = Part(places, None, part.is_replayed, branch=part.branch)

        def forked(session: Session) -> Session:
            session = session.fork(rows)
            return self._resumed(session, copy) if goes_on else session

        def on_device(placement: Placement) -> None:
            if (session := placement.held.get(part)) is not None:
                _keep(copy, forked(session), placement)
            else:
                histories = _histories(part)
                copy.histories = histories if rows is None else [histories[row] for row in rows]

        if part.session is not None:
            copy.session = forked(part.session)
        else:
            self._engine.run(on_device)
        return copy

    def _count_drawn(self, places: np.ndarray, decoded: Decoded) -> None:
        if len(places) == len(self):
            self._drawn = self._drawn + decoded.lengths
        else:
            self._drawn = self._drawn + np.bincount(places, decoded.lengths, len(self)).astype(np.int64)

    def _by_row(self, results: list[tuple[np.ndarray, list[T]]]) -> list[T]:
        found = {place: item for places, items in results for place, item in zip(places.tolist(), items)}
        return [found[place] for place in range(len(self))]

    def append(self, tokens: Ragged, name: str) -> None:
        """`name` is the argument that the tokens came from."""

        def work(rows: Session, places: np.ndarray) -> tuple[None, list[Fault]]:
            own = tokens if len(places) == len(self) else tokens.select(places)
            rows.append(own, self._engine.signature.bos_id)
            return None, []

        self._call(work)
        self._given = Given(name, tokens)

    def feed(self, spared: int = 0) -> None:
        self._call(lambda rows, places: (None, rows.feed(spared)))

    def scores(self) -> np.ndarray:
        results = self._call(lambda rows, places: rows.scores())
        if len(results) == 1:
            return results[0][1]
        scores = np.empty((len(self), self._engine.signature.vocabulary), np.float32)
        for places, lines in results:
            scores[places] = lines
        return scores

    def score(self, targets: Ragged) -> list[np.ndarray]:
        def work(rows: Session, places: np.ndarray) -> tuple[list[np.ndarray], list[Fault]]:
            own = Ragged.of([targets.row(place) for place in places])
            logprobs, faults = rows.score(own)
            return np.split(logprobs, own.offsets[1:-1]), faults

        return self._by_row(self._call(work))

    def begin(self, request: Request) -> None:
        def work(rows: Session, places: np.ndarray) -> tuple[None, list[Fault]]:
            rows.begin(request if len(places) == len(self) else request.select(places))
            return None, []

        self._request = None
        self._call(work)
        self._request, self._drawn, self._given = request, 0, Given("prompt", request.prompt)

    def decode(self, steps: int = ENDLESS) -> Decoded:
        """A row that moves midway may draw `steps` tokens again."""

        def work(rows: Session, places: np.ndarray) -> tuple[Decoded, list[Fault]]:
            decoded = rows.decode(steps)
            return decoded, decoded.faults

        assert self._request is not None
        return Decoded.joined(len(self), self._call(work), self._request)

    def beam_search(self) -> list[list[Hypothesis]]:
        return self._by_row(self._call(lambda rows, places: rows.beam_search()))

    def fork(self, rows: np.ndarray | None = None) -> FallbackSession:
        """It leaves this session as it is, so several threads may fork one that none of them changes."""
        if rows is None:
            parts = [self._forked(part, None, part.places) for part in self._parts]
            copy = FallbackSession(self._engine, self.batch, parts, self._origins)
            copy._given = self._given
            return copy
        parts = [
            self._forked(part, np.searchsorted(part.places, rows[places]), places)
            for part in self._parts
            if len(places := np.flatnonzero(np.isin(rows, part.places)))
        ]
        origins = self._origins and [self._origins[row] for row in rows]
        return FallbackSession(self._engine, self.batch.select(rows), parts, origins)

    def histories(self) -> list[History]:
        return self._by_row([(part.places, _histories(part)) for part in self._parts])

    def slots(self) -> list[Slots]:
        """None for a row in the user's code too."""
        return self._by_row(self._call(lambda rows, places: (rows.slots(), [])))


def _keep(part: Part, session: Session, placement: Placement) -> None:
    if placement.is_gpu:
        placement.held[part], part.histories = session, session.histories()
    else:
        part.session, part.histories = session, None


def _histories(part: Part) -> list[History]:
    histories = part.histories if part.session is None else part.session.histories()
    assert histories is not None
    return histories
