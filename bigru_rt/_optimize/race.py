"""Chooses between a function and a faster form of it by the clock, for each size of call."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")
_HEATS = 3
_CLEAR_GAIN = 3.0
_NEAR = 3  # doublings of a call's size, within which a clear gain is trusted


def size_of(leaves: Sequence[Any]) -> int:
    return sum([x.numel() for x in leaves if isinstance(x, Tensor)])


class Race:
    """The first calls of each size take turns. Both ways give the same result, so none is run twice."""

    def __init__(self, size: int = 0, gain: float = 0) -> None:
        """`gain` is one that has been measured already, at that size."""
        self._times: dict[int, tuple[list[float], list[float]]] = {}
        self.winners: dict[int, bool] = {}  # whether it is ours, by the number of bits in the size
        self._note(size.bit_length(), gain)

    def _note(self, bits: int, gain: float) -> None:
        if gain >= _CLEAR_GAIN:
            for near in range(max(bits - _NEAR, 0), bits + _NEAR + 1):
                self.winners.setdefault(near, True)

    def is_won(self, size: int) -> bool:
        return self.winners.get(size.bit_length(), False)

    def is_lost(self, size: int) -> bool:
        return not self.winners.get(size.bit_length(), True)

    def run(self, size: int, begun: float, ours: Callable[[], T], theirs: Callable[[], T]) -> T:
        """Our time counts from `begun`, as the function alone needs no checks."""
        bits = size.bit_length()
        is_ours = self.winners.get(bits)
        if is_ours is not None:
            return ours() if is_ours else theirs()
        our_times, their_times = self._times.setdefault(bits, ([], []))
        is_ours = len(our_times) <= len(their_times) + 1  # our first call may still compile
        begun = begun if is_ours else time.perf_counter()
        result = ours() if is_ours else theirs()
        (our_times if is_ours else their_times).append(time.perf_counter() - begun)
        if len(their_times) >= _HEATS:
            gain = min(their_times) / min(our_times)
            self.winners[bits] = gain > 1
            self._note(bits, gain)
        return result
