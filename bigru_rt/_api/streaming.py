"""Tokens one step at a time. No work is done between steps, so closing a stream stops it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._backends.interface import SEEN, Decoded, Finish, Ragged, Request
from .bank import Bank
from .core import Fed
from .engines import Placement
from .parts import Located, Part, visit
from .requests import Asked, for_rows
from .results import merged
from .settings import seen_tokens


def _followed(first: Ragged | None, then: Ragged, rows: int, dtype: object = np.int64) -> Ragged:
    if first is None:
        return then
    return Ragged.of([np.concatenate([first.row(k), then.row(k)]) for k in range(rows)], dtype)


class _Stream:
    """A row that has to move begins again from the bank, with all that it has said as its prefix."""

    def __init__(self, bank: Bank, request: Request) -> None:
        self._bank, self._request = bank, request
        self._said = bytearray()  # int32 [steps, rows]; kept only where a row may have to move
        self._lengths = np.zeros(len(bank), np.int64)
        self._finish = np.zeros(len(bank), np.uint8)
        self._is_replayed = np.zeros(len(bank), bool)
        self._parts = bank.each(lambda at: Part(self._begun(at)))

    def _request_for(self, places: np.ndarray) -> Request:
        request, rows = for_rows(self._request, places), len(places)
        if not self._said:
            return request
        steps, lengths = np.frombuffer(bytes(self._said), np.int32), self._lengths[places]
        said = Ragged.of([steps[k :: len(self._bank)][:n] for k, n in zip(places, lengths)])
        request.settings["position"] += lengths
        request.settings["max_new_tokens"] -= lengths
        request.settings["max_new_tokens"][self._finish[places] != Finish.RUNNING.value] = 0
        seen = seen_tokens(said, "in_output", self._bank.core.signature.vocabulary)
        request.seen = _followed(request.seen, seen, rows, SEEN)
        request.prefix = _followed(request.prefix, said, rows)
        request.tail = _followed(request.tail, said, rows)
        return request

    def _begun(self, at: Located) -> Located:
        rows = at.value.select(np.arange(len(at.places)))
        return at._replace(value=rows.decode(self._request_for(at.places)))

    def _rebuilt(self, placement: Placement, places: np.ndarray) -> list[Located]:
        places = places[~self._is_replayed[places]]
        return [*map(self._begun, self._bank.prefilled(placement, places))] if len(places) else []

    @staticmethod
    def _drawn(at: Located) -> tuple[Part, Decoded]:
        return Part(at), at.value.run(1)

    def _taken_over(self, part: Part, decoded: Decoded) -> list[Part]:
        """The newly faulted rows, ready to draw in the user's code. A backend may repeat old faults."""
        places = part.places
        faults = [f for f in decoded.faults if part.is_replayed or not self._is_replayed[places[f.row]]]
        assert self._request.prefix is not None
        lost = places[self._bank.lost_rows(places, faults, Fed("prompt", self._request.prefix))]
        if not len(lost):
            return []
        self._is_replayed[lost] = True
        return [Part(self._begun(self._bank.replayed(lost, faults)))]

    def advance(self) -> Decoded:
        waiting, self._parts, pieces = self._parts, [], []
        for old in waiting:
            for part, decoded in visit(self._bank.core, old, self._drawn, self._rebuilt):
                self._parts.append(part)
                pieces.append((part.places, decoded))
                if decoded.faults:
                    waiting += self._taken_over(part, decoded)
        if self._bank.journals is None:
            return pieces[0][1]
        decoded = pieces[0][1] if len(pieces) == 1 else merged(len(self._bank), pieces, self._request)
        self._said += decoded.tokens.astype(np.int32).tobytes()
        self._lengths += decoded.lengths
        # `.value`: on Python 3.11, NumPy can swallow a Ctrl-C while it inspects an enum.
        self._finish = np.where(self._finish == Finish.RUNNING.value, decoded.finish, self._finish)
        return decoded._replace(finish=self._finish)


def steps(bank: Bank, asked: Asked) -> Iterator[Decoded]:
    """Each holds one token for every row that is still running."""
    stream = _Stream(bank, asked.request)
    while (decoded := stream.advance()).tokens.size:
        yield decoded
