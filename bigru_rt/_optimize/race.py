"""Chooses between a function and a faster form of it by the clock, for each size of call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")
_HEATS = 3
_CLEAR_GAIN = 3.0
_NEAR = 3  # doublings of a call's size, within which a clear gain is trusted
_REMATCH = 24  # calls after a lost race, which a busy machine may have decided


def size_of(leaves: Sequence[Any]) -> int:
    """The number of bits in the number of elements."""
    return sum([x.numel() for x in leaves if isinstance(x, Tensor)]).bit_length()


class Race:
    """Our times count from when the call began, since the function alone needs none of our checks."""

    def __init__(self, size: int = 0, gain: float = 0) -> None:
        """`gain` is one that has been measured already, at that size."""
        self.won: set[int] = set()
        self.lost: dict[int, int] = {}  # with the calls until the rematch
        self._times: dict[int, tuple[list[float], list[float]]] = {}
        self._trust(size, gain)

    def _trust(self, size: int, gain: float) -> None:
        if gain >= _CLEAR_GAIN:
            self.won.update(set(range(size - _NEAR, size + _NEAR + 1)) - self.lost.keys())

    def is_lost(self, size: int) -> bool:
        calls = self.lost.pop(size, 0)
        if calls > 1:
            self.lost[size] = calls - 1
        return calls > 0

    def _judge(self, size: int, ours: list[float], theirs: list[float]) -> None:
        if len(theirs) >= _HEATS:
            self._times.pop(size, None)
            gain = statistics.median(theirs) / statistics.median(ours[-_HEATS:])
            self._trust(size, gain)
            if gain > 1:
                self.won.add(size)
            else:
                self.lost[size] = _REMATCH

    def side_by_side(self, size: int, begun: float, theirs: Callable[[], T]) -> T:
        """For a form without effects, which has just run: the function runs the same call."""
        our_times, their_times = self._times.setdefault(size, ([], []))
        our_times.append((middle := time.perf_counter()) - begun)
        result = theirs()
        their_times.append(time.perf_counter() - middle)
        self._judge(size, our_times, their_times)
        return result

    def in_turns(self, size: int, begun: float, ours: Callable[[], T], theirs: Callable[[], T]) -> T:
        """For a form with effects, so that each call runs one way."""
        our_times, their_times = self._times.setdefault(size, ([], []))
        if len(our_times) <= len(their_times) + 2 * _HEATS:  # at first its parts compile, and race
            result = ours()
            our_times.append(time.perf_counter() - begun)
            return result
        begun, result = time.perf_counter(), theirs()
        their_times.append(time.perf_counter() - begun)
        self._judge(size, our_times, their_times)
        return result
