"""Follows the model: notices that it has changed, and paces the compiles that this causes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from .._capture.sandbox import Snapshot, Survey
from .._capture.self_state import Place

_PROMPT_COMPILES = 3
_LONGEST_WAIT = 64  # calls
_requires_grad = operator.attrgetter("requires_grad")


class Watch:
    def __init__(self) -> None:
        self.places: list[Place] = []  # state, which is read at each call and so is no change
        self._snapshot: Snapshot | None = None
        self._tensors: list[Any] = []
        self._changes = self._steady_calls = 0

    def take(self, roots: Sequence[Any]) -> None:
        survey = Survey(roots, skipped=[(place.owner, place.name) for place in self.places])
        self._snapshot, self._tensors = Snapshot(survey, survey.tensors), survey.tensors

    def add(self, places: Sequence[Place]) -> bool:
        """Returns whether any is new."""
        known = {(hash(place.owner), place.name) for place in self.places}
        new = [place for place in places if (hash(place.owner), place.name) not in known]
        self.places = [*self.places, *new]
        return bool(new)

    def holds(self) -> bool:
        if self._snapshot is None:
            return False
        if self._snapshot.holds():
            self._steady_calls += 1
            return True
        self._changes = 1 if self._steady_calls > 4 * _LONGEST_WAIT else self._changes + 1
        self._steady_calls = 0
        return False

    @property
    def is_settled(self) -> bool:
        """A model that changes between most calls, as in training, is not worth compiling each time."""
        wait = 0 if self._changes <= _PROMPT_COMPILES else 2 ** min(self._changes - _PROMPT_COMPILES + 2, 16)
        return self._steady_calls >= min(wait, _LONGEST_WAIT)

    def wants_gradients(self) -> int:
        return sum(map(_requires_grad, self._tensors))
