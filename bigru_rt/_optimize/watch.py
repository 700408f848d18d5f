"""Follows the model: notices that it has changed, and paces the compiles that this causes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from .._capture.sandbox import Snapshot, Survey
from .._capture.sandbox.scripted import CppModule
from .._capture.self_state import Effects, Place

_PROMPT_COMPILES = 4
_WAIT = 32  # calls without a change
_READS_ANY_NAME = {"getattr", "vars", "__dict__"}
_requires_grad = operator.attrgetter("requires_grad")


def _key(owner: Any, name: str) -> tuple[int, str]:
    return hash(owner) if isinstance(owner, CppModule) else id(owner), name


def _reaches(survey: Survey, owner: Any) -> bool:
    return hash(owner) in survey.scripted if isinstance(owner, CppModule) else id(owner) in survey.reached


class Watch:
    def __init__(self, function: Callable[..., Any], outer: Watch | None) -> None:
        """`outer` is that of the function of which this one is a part. What that writes, this may read."""
        self.places: list[Place] = []  # state, which is read at each call and so is no change
        self.logs: list[tuple[Any, str]] = []  # what else the function changes, which no plan may read
        self.names: set[str] = set()  # all that the code spells out
        self._function, self._outer = function, outer
        self._objects: dict[int, Any] = {}  # among the arguments, and watched like the model
        self._snapshot: Snapshot | None = None
        self._tensors: list[Any] = []
        self._changes = self._steady_calls = 0

    def _take(self) -> None:
        roots, skipped = [self._function, *self._objects.values()], list(self.logs)
        if self._outer is not None:
            survey = Survey(roots)
            self._add_places([x for x in self._outer.places if _reaches(survey, x.owner)])
            if not survey.names & _READS_ANY_NAME:
                skipped += [(owner, name) for owner, name in self._outer.logs if name not in survey.names]
        survey = Survey(roots, skipped=[*skipped, *((x.owner, x.name) for x in self.places)])
        self.names = survey.names
        self._snapshot, self._tensors = Snapshot(survey, survey.tensors), survey.tensors

    def _add_places(self, places: Sequence[Place]) -> None:
        known = {_key(x.owner, x.name) for x in self.places}
        self.places = [*self.places, *(x for x in places if _key(x.owner, x.name) not in known)]

    def has(self, objects: Sequence[Any]) -> bool:
        return all(id(value) in self._objects for value in objects)

    def add(self, effects: Effects, objects: Sequence[Any]) -> bool:
        """Returns whether the function changes more than was known when the plans so far were made."""
        before, known = len(self.places) + len(self.logs), {_key(*pair) for pair in self.logs}
        self._add_places(effects.places)
        self.logs += [pair for pair in effects.logs if _key(*pair) not in known]
        self._objects |= {id(value): value for value in objects}
        self._take()
        return len(self.places) + len(self.logs) > before

    def holds(self, calls: int) -> bool:
        """Whether the model is as it was so many calls ago."""
        if self._snapshot is not None and self._snapshot.holds():
            self._steady_calls += calls
            return True
        if self._snapshot is not None:
            self._changes = 1 if self._steady_calls > 8 * _WAIT else self._changes + 1
        self._steady_calls, self._objects = 0, {}
        self._take()
        return False

    @property
    def is_settled(self) -> bool:
        """A model that changes between most calls, as in training, is not worth compiling each time."""
        return self._changes <= _PROMPT_COMPILES or self._steady_calls >= _WAIT

    def wants_gradients(self) -> int:
        return sum(map(_requires_grad, self._tensors))
