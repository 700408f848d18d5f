"""What has been settled for each kind of call."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from .domain import Domain
from .native_call import NativeCall
from .race import Race
from .structure import Structure


class Level(enum.IntEnum):
    WHOLE = 1
    PARTS = 2
    ITSELF = 3


class Refusal(Exception):
    """The call cannot run as one plan."""

    def __init__(self, level: Level, reason: str) -> None:
        super().__init__(reason)
        self.level, self.reason = level, reason


@dataclass(eq=False)
class Recording:
    native: NativeCall
    domain: Domain
    race: Race | None  # None where the clock may not choose
    hits: int = 0


@dataclass(eq=False)
class Route:
    """For the calls that differ only in their values, sizes, strings and objects."""

    level: Level = Level.WHOLE
    reason: str = ""  # why it is not at the top level, or not for every call
    recordings: dict[Structure, list[Recording]] = field(default_factory=dict)
    attempts: int = 0  # at a recording
    hopeless: set[str] = field(default_factory=set)  # the guards' reasons that no further recording answered
    hits: int = 0
    misses: int = 0
    is_timed: bool = True  # not where it draws random numbers, or does its work after it has returned
    race: Race = field(default_factory=Race)  # between the parts and the function

    def count_hit(self, recording: Recording, among: list[Recording]) -> None:
        """The plan that takes most calls comes to be tried first."""
        self.hits += 1
        recording.hits += 1
        if recording.hits > 2 * among[0].hits + 8:
            among[:] = sorted(among, key=lambda each: -each.hits)
