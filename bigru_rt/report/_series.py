"""The data that the reader hands to the analysis."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple


class Point(NamedTuple):
    step: int
    value: float
    wall_time: float


Series = list[Point]


@dataclass
class Session:
    """Scalars that one writer logged without a restart, in the order written."""

    points: list[tuple[str, Point]] = field(default_factory=list)
    purge_step: int | None = None  # set where the writer announced a restart
    folder: str = ""


@dataclass
class Run:
    name: str
    files: list[str]
    last_event: float
    scalars: dict[str, Series]
    config: dict[str, dict[str, Any]]
    warnings: list[str]


def finite(series: Series) -> Series:
    return [point for point in series if math.isfinite(point.value)]


def interval(series: Series) -> float:
    """The usual number of steps between two points. A lone point counts from step 0."""
    gaps = [b.step - a.step for a, b in pairwise(series) if b.step > a.step]
    return median(gaps) if gaps else max(series[-1].step, 1)


def has_timeline(series: Series) -> bool:
    """False where steps do not tell progress: a counter that starts again, or that never moves."""
    if len(series) > 2 and series[0].step == series[-1].step:
        return False
    return all(a.step <= b.step for a, b in pairwise(series))
