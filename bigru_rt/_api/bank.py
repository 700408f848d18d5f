"""The decoder state of a batch, wherever each row is running.

A bank never changes: work is done on a copy, so an error or an interrupt loses nothing. Where a row may
have to move (to the user's code, or off a full GPU), the bank also remembers the tokens that it was fed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from .._backends.interface import Decoded, Fault, Hypothesis, Ragged, Request, Rows
from .core import Core, Fed
from .engines import Placement
from .inputs import Inputs
from .parts import Located, Part, visit
from .requests import for_rows
from .results import merged

T = TypeVar("T")
Work = Callable[[Rows, np.ndarray], tuple[T, list[Fault]]]  # is given some rows, and their places in the bank
Slots = list[list[np.ndarray] | None]
Journal = tuple[np.ndarray, ...]  # one row's tokens, in pieces that get shorter


def _extended(journal: Journal, tokens: np.ndarray) -> Journal:
    """Joins only pieces of like length, so that a long run of single tokens is not quadratic."""
    last = tokens.astype(np.int32)
    while journal and len(journal[-1]) <= 2 * len(last):
        journal, last = journal[:-1], np.concatenate([journal[-1], last])
    return (*journal, last) if len(last) else journal


class Bank:
    __slots__ = ("core", "inputs", "journals", "origin", "parts")

    def __init__(
        self,
        core: Core,
        inputs: Inputs,
        parts: Sequence[Part],
        journals: list[Journal] | None,  # since the start, or since `origin`
        origin: Slots | None = None,
    ) -> None:
        self.core, self.inputs, self.parts, self.journals, self.origin = core, inputs, parts, journals, origin

    @staticmethod
    def start(core: Core, inputs: Inputs, origin: Slots | None = None) -> Bank:
        """The inputs must not change afterwards."""
        bank = Bank(core, inputs, (), [()] * len(inputs), origin)
        if not len(inputs):
            return bank
        every = np.arange(len(inputs))
        if core.is_native(inputs):
            bank.parts = core.run(lambda placement: [*map(Part, bank.prefilled(placement, every))])
        else:
            bank.parts = [Part(bank.replayed(every, []))]
        if not core.steps_may_fall_back and all(p.on_host and not p.is_replayed for p in bank.parts):
            bank.journals = None
        return bank

    def __len__(self) -> int:
        return len(self.inputs)

    def history(self, places: np.ndarray) -> Ragged:
        assert self.journals is not None
        return Ragged.of([np.concatenate(self.journals[k] or [[]]) for k in places])

    def _inputs_of(self, places: np.ndarray) -> Inputs:
        return self.inputs if len(places) == len(self) else self.inputs.select(places)

    def replayed(self, places: np.ndarray, faults: Sequence[Fault]) -> Located:
        """These rows as the bank has them, but in the user's code."""
        if self.core.replay is None or self.journals is None or self.origin is not None:
            raise ValueError("a row needs the model's own code, but the tokens that it was fed are not known")
        rows = self.core.replay.prefill(self._inputs_of(places))
        rows.feed(self.history(places))
        self.core.replayed(faults, self.inputs)
        return Located(places, rows, None)

    def lost_rows(self, places: np.ndarray, faults: list[Fault], fed: Fed | None) -> np.ndarray:
        """Which of these rows the user's code must take over. Raises if the fault is the caller's."""
        own = fed and Fed(fed.name, fed.tokens.select(places))
        return self.core.rows_to_replay(faults, self._inputs_of(places), own)

    def _split(
        self, at: Located, faults: list[Fault], fed: Fed | None
    ) -> tuple[list[Located], list[Located]]:
        """The sound rows as they are now, and the faulted ones in the user's code as they were before."""
        if not faults:
            return [at], []
        lost = self.lost_rows(at.places, faults, fed)
        kept = np.setdiff1d(np.arange(len(at.places)), lost)
        sound = [Located(at.places[kept], at.value.select(kept), at.placement)] if len(kept) else []
        return sound, [self.replayed(at.places[lost], faults)]

    def prefilled(self, placement: Placement, places: np.ndarray) -> list[Located]:
        """These rows as the bank has them, worked out again."""
        assert self.journals is not None
        rows, faults = placement.engine.prefill(self._inputs_of(places).batch())
        if self.origin is not None:
            rows.write_slots([self.origin[k] for k in places])
        if any(self.journals):
            faults = faults + rows.feed(self.history(places))
        sound, replayed = self._split(Located(places, rows, placement), faults, None)
        return sound + replayed

    def each(self, use: Callable[[Located], T]) -> list[T]:
        """`use` must leave the rows as they are."""
        return [result for part in self.parts for result in visit(self.core, part, use, self.prefilled)]

    def _do(self, work: Work[T], fed: Fed) -> tuple[list[Part], list[tuple[np.ndarray, T]]]:
        """The parts after the work, and its results by place. A later result replaces an earlier one."""

        def use(at: Located) -> tuple[list[Part], list[tuple[np.ndarray, T]]]:
            rows = at.value.select(np.arange(len(at.places)))
            result, faults = work(rows, at.places)
            sound, replayed = self._split(Located(at.places, rows, at.placement), faults, fed)
            return _joined([([*map(Part, sound)], [(at.places, result)]), *map(use_again, replayed)])

        def use_again(at: Located) -> tuple[list[Part], list[tuple[np.ndarray, T]]]:
            result, faults = work(at.value, at.places)
            self._split(at, faults, fed)  # the only faults left are the caller's, which raise
            return [Part(at)], [(at.places, result)]

        return _joined(self.each(use))

    def _after(self, parts: list[Part], fed: Callable[[int], np.ndarray]) -> Bank:
        journals = self.journals and [_extended(old, fed(k)) for k, old in enumerate(self.journals)]
        return Bank(self.core, self.inputs, parts, journals, self.origin)

    def step(self, tokens: np.ndarray) -> tuple[Bank, np.ndarray]:
        fed = Fed("token", Ragged(tokens, np.arange(len(tokens) + 1)))
        parts, results = self._do(lambda rows, places: rows.step(tokens[places]), fed)
        if len(results) == 1:
            scores = results[0][1]
        else:
            scores = np.empty((len(self), self.core.signature.vocabulary), np.float32)
            for places, lines in results:
                scores[places] = lines
        return self._after(parts, fed.tokens.row), scores

    def feed(self, tokens: Ragged, name: str = "tokens") -> Bank:
        if not len(tokens.data):
            return self
        parts, _ = self._do(lambda rows, places: (None, rows.feed(tokens.select(places))), Fed(name, tokens))
        return self._after(parts, tokens.row)

    def score(self, tokens: Ragged, targets: Ragged, name: str = "targets") -> list[np.ndarray]:
        def work(rows: Rows, places: np.ndarray) -> tuple[list[np.ndarray], list[Fault]]:
            fed, wanted = (Ragged.of([each.row(k) for k in places]) for each in (tokens, targets))
            logprobs, faults = rows.score(fed, wanted)
            return np.split(logprobs, wanted.offsets[1:-1]), faults

        return self._by_row(self._do(work, Fed(name, tokens))[1])

    def decode(self, request: Request) -> tuple[Bank, Decoded]:
        """Afterwards a row that drew any token has been fed its prefix and all but the last that it drew."""
        prefix = request.prefix
        assert prefix is not None

        def work(rows: Rows, places: np.ndarray) -> tuple[Decoded, list[Fault]]:
            own = for_rows(request, places)
            decoded = rows.decode(own).run(int(own.settings["max_new_tokens"].max()))
            return decoded, decoded.faults

        def fed(k: int) -> np.ndarray:
            drawn = whole.tokens[k, : whole.lengths[k]]
            return np.append(prefix.row(k), drawn[:-1]) if len(drawn) else drawn

        parts, pieces = self._do(work, Fed("prompt", prefix))
        whole = merged(len(self), pieces, request)
        return self._after(parts, fed), whole

    def beam_search(self, request: Request, beams: int, length_penalty: float) -> list[list[Hypothesis]]:
        def work(rows: Rows, places: np.ndarray) -> Any:
            return rows.beam_search(for_rows(request, places), beams, length_penalty)

        assert request.prefix is not None
        return self._by_row(self._do(work, Fed("prompt", request.prefix))[1])

    def select(self, chosen: np.ndarray) -> Bank:
        def use(at: Located) -> Part | None:
            places = np.flatnonzero(np.isin(chosen, at.places))
            if not len(places):
                return None
            rows = at.value.select(np.searchsorted(at.places, chosen[places]))
            return Part(Located(places, rows, at.placement))

        journals = self.journals and [self.journals[k] for k in chosen]
        origin = self.origin and [self.origin[k] for k in chosen]
        return Bank(self.core, self.inputs.select(chosen), [*filter(None, self.each(use))], journals, origin)

    def slots(self) -> Slots:
        """Only where no row is in the user's code."""
        return self._by_row(self.each(lambda at: (at.places, at.value.read_slots())))

    def _by_row(self, results: list[tuple[np.ndarray, list[T]]]) -> list[T]:
        found = {place: item for places, items in results for place, item in zip(places.tolist(), items)}
        return [found[k] for k in range(len(self))]


def _joined(outcomes: list[tuple[list[Part], list[T]]]) -> tuple[list[Part], list[T]]:
    if len(outcomes) == 1:
        return outcomes[0]
    return [part for parts, _ in outcomes for part in parts], [x for _, each in outcomes for x in each]
