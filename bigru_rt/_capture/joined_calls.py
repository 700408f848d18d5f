"""Runs a host call once for rows of one shape, where that gives each what it gets alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from .._backends.interface import Batch
from .independence import RowIndependence

Arrays = list[np.ndarray]
Axes = tuple[int | None, ...]  # along which the rows of each operand are joined; None for a constant


def _candidates(operands: Arrays, are_constant: Sequence[bool]) -> list[Axes]:
    """The rows' axis has one entry in a plan, unless the model has merged it with the first."""

    def chosen(x: np.ndarray, rank: int) -> int:
        single = [axis for axis, size in enumerate(x.shape) if size == 1]
        return single[min(rank, len(single) - 1)] if single and rank >= 0 else 0

    choices = (
        tuple(None if is_constant else chosen(x, rank) for x, is_constant in zip(operands, are_constant))
        for rank in (0, 1, -1)
    )
    return list(dict.fromkeys(choices))


def _by_row(result: np.ndarray, shape: tuple[int, ...], rows: int) -> np.ndarray:
    """[rows, the elements of one]."""
    if result.shape == (rows, *shape):
        return result.reshape(rows, -1)
    (axis,) = (k for k, (a, b) in enumerate(zip(result.shape, shape, strict=True)) if a != b)
    parts = result.reshape(*shape[:axis], rows, *shape[axis:])
    return np.moveaxis(parts, axis, 0).reshape(rows, -1)


class JoinedCalls:
    def __init__(self, are_constant: Sequence[bool]) -> None:
        self._are_constant = are_constant
        self._layouts: dict[Axes, RowIndependence] | None = None

    def __call__(
        self, run: Callable[[Arrays], Arrays], rows: list[Arrays], shapes: list[tuple[int, ...]]
    ) -> np.ndarray | None:
        """Each row's results end to end, given the shapes that they have. None if the rows must run alone."""
        if self._layouts is None:
            self._layouts = {axes: RowIndependence() for axes in _candidates(rows[0], self._are_constant)}
        columns = [np.stack(column) for column in zip(*rows)]
        batch = Batch(np.empty((len(rows), 0), np.int64), columns)

        def together(axes: Axes) -> np.ndarray:
            joined = [x[0] if axis is None else np.concatenate(x, axis) for x, axis in zip(columns, axes)]
            results = zip(run(joined), shapes, strict=True)
            return np.concatenate([_by_row(result, shape, len(rows)) for result, shape in results], 1)

        def agrees(check: RowIndependence, joint: np.ndarray, row: int) -> bool:
            alone = [x.ravel() for x in run(rows[row])]
            parts = np.split(joint[row], np.cumsum([*map(len, alone)])[:-1])
            return all(map(check.agree, parts, alone))

        for axes, check in self._layouts.items():
            if not check.allows(batch):
                continue
            compared = check.rows_to_compare(batch)
            joint = check.together(functools.partial(together, axes), is_watched=bool(compared))
            if joint is None and compared:
                run(rows[0])  # unless this raises too, the layout is to blame
                check.is_refuted = True
            elif joint is None or all(agrees(check, joint, row) for row in compared):
                if compared:
                    check.trust(batch)
                return joint
        return None
