"""Sequences that follow from their positions and their length alone, such as an interpolation's weights.

Such a sequence can be streamed if it repeats with every hop, and only its last few positions feel the end.
That is found by computing it for many lengths.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from ..definitions import Kind
from ..evaluate import evaluate_nodes
from ..graph import Node, ordered

SETTLED_HOPS = 16  # a pattern must repeat from here on
_TOLERANCE = 1e-4


class Pattern(NamedTuple):
    margin: int  # how many of the last positions depend on where the signal ends
    # For each position of a hop: the least and the greatest value, less the increase of the hops before it.
    lowest: np.ndarray
    highest: np.ndarray


def needs_no_input(node: Node) -> bool:
    return all(x.op == "size" or x.kind in (Kind.CONSTANT, Kind.VIEW, Kind.COMPUTE) for x in ordered([node]))


def pattern_of(node: Node, time: int, hop: int, rate: int, increase: int) -> Pattern | None:
    """With every hop, the node gains `rate` positions, and its values grow by `increase`."""

    def residues(frames: int) -> np.ndarray:
        values: dict[Node, np.ndarray] = {}
        with contextlib.suppress(ArithmeticError, IndexError, ValueError):
            evaluate_nodes(ordered([node]), values, [frames], np.float32)
        if node not in values or not values[node].size:
            return np.empty((0, 1))
        rows = np.moveaxis(values[node], time, 0).reshape(values[node].shape[time], -1)
        return rows - (np.arange(len(rows)) // rate * increase)[:, None]

    far = residues(8 * SETTLED_HOPS * hop)
    settled = far[SETTLED_HOPS * rate : -SETTLED_HOPS * rate]
    if len(settled) <= rate or not np.allclose(settled[rate:], settled[:-rate], 0, _TOLERANCE):
        return None
    margin, lowest, highest = 0, np.full(rate, np.inf), np.full(rate, -np.inf)
    for frames in (
        *range(1, 2 * hop + SETTLED_HOPS),
        *range(3 * SETTLED_HOPS * hop, (3 * SETTLED_HOPS + 1) * hop),
    ):
        rows = residues(frames)
        differing = np.flatnonzero((rows != far[: len(rows)]).any(1))
        margin = max(margin, len(rows) - differing.min(initial=len(rows)))
        np.minimum.at(lowest, np.arange(len(rows)) % rate, rows.min(1))
        np.maximum.at(highest, np.arange(len(rows)) % rate, rows.max(1))
    return Pattern(int(margin), lowest, highest) if margin <= SETTLED_HOPS * rate else None
