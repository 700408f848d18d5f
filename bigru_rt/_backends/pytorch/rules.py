"""What a request means for a row after the tokens that it has drawn so far."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..interface import BIAS, SEEN, Finish, Ragged, Request
from .sampler import settings_by_row


def rows_of(ragged: Ragged | None) -> list[list[int]]:
    return [] if ragged is None else [ragged.row(i).tolist() for i in range(len(ragged.offsets) - 1)]


def has_penalties(settings: np.ndarray) -> bool:
    repeats, presence = settings["repetition_penalty"] != 1, settings["presence_penalty"] != 0
    return bool((repeats | presence | (settings["frequency_penalty"] != 0)).any())


class Rules:
    def __init__(self, request: Request, rows: int) -> None:
        self.request, self.settings = request, settings_by_row(request, rows)
        self.budgets: list[int] = self.settings["max_new_tokens"].tolist()
        self.eos = set() if request.eos is None else set(request.eos.tolist())
        self.stops = [stop for stop in rows_of(request.stops) if stop]
        self._quiet: list[int] = (self.settings["min_new_tokens"] - self.settings["position"]).tolist()
        self._penalised = has_penalties(self.settings)

    def prefix(self, row: int) -> np.ndarray:
        return np.empty(0, np.int64) if self.request.prefix is None else self.request.prefix.row(row)

    def tail(self, row: int) -> list[int]:
        return [] if self.request.tail is None else self.request.tail.row(row).tolist()

    def next_draw(self, rows: Sequence[int], outputs: Sequence[list[int]]) -> Request:
        """The sampler's request for these rows, each of which has drawn its `outputs` in this call."""
        settings = self.settings[list(rows)]
        settings["position"] += np.array([len(output) for output in outputs], np.int64)
        seen = Ragged.of([*map(self._seen, rows, outputs)], SEEN) if self._penalised else None
        early = (settings["position"] < settings["min_new_tokens"]) & bool(self.eos)
        if early.any():
            return Request(settings, seen=seen, bias=Ragged.of([*map(self._bias, rows, early)], BIAS))
        return Request(settings, seen=seen, bias=self.request.bias and self.request.bias.select(rows))

    def _seen(self, row: int, output: list[int]) -> np.ndarray:
        new = np.zeros(len(output), SEEN)
        new["token"], new["in_output"] = output, 1
        return new if self.request.seen is None else np.concatenate([self.request.seen.row(row), new])

    def _bias(self, row: int, bans_eos: bool) -> np.ndarray:
        bias = {} if self.request.bias is None else dict(self.request.bias.row(row).tolist())
        return np.array([*(bias | dict.fromkeys(self.eos if bans_eos else (), -math.inf)).items()], BIAS)

    def ending(self, row: int, output: list[int]) -> Finish:
        """EOS or STOP if the last token ends the row, else RUNNING."""
        if output[-1] in self.eos:
            return Finish.EOS
        if self.stops and len(output) > self._quiet[row]:
            earlier = self.tail(row)
            if any((earlier + output[-len(stop) :])[-len(stop) :] == stop for stop in self.stops):
                return Finish.STOP
        return Finish.RUNNING
