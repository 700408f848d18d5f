"""The shapes and numbers for which a plan holds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from .._plan.sizes import Shape, symbols_in


def _shape_of(leaf: Any) -> Any:
    return np.shape(leaf) if type(leaf) is list else getattr(leaf, "shape", ())


class Domain:
    def __init__(
        self,
        shapes: Sequence[Shape],
        unused: Collection[int],
        least: Sequence[int],
        ranges: dict[int, tuple[Any, Any]],
    ) -> None:
        """`least` has each symbol's smallest value, and `ranges` the bounds of some of the leaves."""
        # For each axis its size, or the negative number -1 - k for symbol k.
        self._shapes = {
            k: [dim if isinstance(dim, int) else -1 - min(symbols_in(dim)) for dim in shape]
            for k, shape in enumerate(shapes)
            if k not in unused
        }
        self._unused, self._least, self._ranges = unused, least, ranges
        self._last: tuple[list[Any] | None, np.ndarray | None] = None, None

    def used(self, leaves: Sequence[Any]) -> Sequence[Any]:
        return [0 if k in self._unused else x for k, x in enumerate(leaves)] if self._unused else leaves

    def sizes(self, leaves: Sequence[Any]) -> np.ndarray | None:
        """The symbols' values, or None for a call outside the domain."""
        for k, (low, high) in self._ranges.items():
            if not low <= leaves[k] <= high:
                return None
        shapes, last = list(map(_shape_of, leaves)), self._last
        if shapes != last[0]:
            last = self._last = shapes, self._matched(shapes)
        return last[1]

    def _matched(self, shapes: Sequence[Sequence[int]]) -> np.ndarray | None:
        sizes: dict[int, int] = {}
        for k, dims in self._shapes.items():
            if len(shapes[k]) != len(dims):
                return None
            for size, dim in zip(shapes[k], dims):
                if size != (dim if dim >= 0 else sizes.setdefault(-1 - dim, size)):
                    return None
        values = [sizes[k] for k in range(len(self._least))]
        return np.array(values, np.int64) if all(n >= low for n, low in zip(values, self._least)) else None
