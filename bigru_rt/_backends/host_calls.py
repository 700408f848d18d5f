"""How every backend runs a `host` node for some rows."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .._plan.ops import HostCall

HostRow = tuple[list[np.ndarray], list[int]]  # its operands and its symbols
_FEWEST_JOINED = 3  # for fewer rows, joining them costs more than it saves


def call_for_rows(call: HostCall, rows: Sequence[HostRow]) -> list[np.ndarray | None]:
    """Each row's result; None where the call raises, which the engine reports as that row's fault."""
    results: list[np.ndarray | None] = [None] * len(rows)
    if len(rows) >= _FEWEST_JOINED and (together := getattr(call, "together", None)):
        groups = defaultdict(list)
        for place, (_, symbols) in enumerate(rows):
            groups[tuple(symbols)].append(place)
        for shared, places in groups.items():
            with contextlib.suppress(Exception):  # each row then runs alone, and shows whose fault it is
                joint = (
                    together([rows[k][0] for k in places], shared) if len(places) >= _FEWEST_JOINED else None
                )
                for place, result in zip(places, () if joint is None else joint):
                    results[place] = np.asarray(result, np.float32, order="C")
    for place, (operands, symbols) in enumerate(rows):
        if results[place] is None:
            with contextlib.suppress(Exception):
                results[place] = np.asarray(call(operands, symbols), np.float32, order="C")
    return results
