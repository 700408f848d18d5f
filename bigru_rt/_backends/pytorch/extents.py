"""The run-time sizes of a batch: each row's own, and the padded size that holds them all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._plan.sizes import Dim, Real, Shape, evaluate, evaluate_real
from .tensors import along, upload

T = TypeVar("T")
UNDEFINED = -(2**40)  # stands for a size that has no value


@functools.lru_cache(maxsize=1 << 14)
def size_for(dim: Dim | Real, symbols: tuple[int, ...]) -> int:
    """A Real gives the bits of its float64, so that it can travel to a device among the sizes."""
    try:
        if isinstance(dim, Real):
            return int(np.float64(evaluate_real(dim, symbols)).view(np.int64))
        return evaluate(dim, symbols)
    except ArithmeticError:
        return UNDEFINED


class Extents:
    """Padding lies at the end of each axis and may hold anything, NaN included."""

    def __init__(self, symbols: np.ndarray, device: torch.device, parent: Extents | None = None) -> None:
        self.symbols, self.device, self.rows = symbols, device, len(symbols)
        self._parent = parent
        self._memo: dict[Hashable, Any] = {}

    def memo(self, key: Hashable, build: Callable[[], T]) -> T:
        """For what depends on the sizes alone, such as masks and index maps."""
        if key not in self._memo:
            self._memo[key] = build()
        return self._memo[key]

    def select(self, rows: np.ndarray) -> Extents:
        """Some of the rows, padded as the whole batch is."""
        return Extents(self.symbols[rows], self.device, self._parent or self)

    def sizes(self, dim: Dim | Real) -> list[int]:
        rows = self.memo("rows", lambda: [tuple(row) for row in self.symbols.tolist()])
        return self.memo(("sizes", dim), lambda: [size_for(dim, row) for row in rows])

    def padded(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if self._parent is not None:
            return self._parent.padded(dim)
        return self.memo(("padded", dim), lambda: max([0, *self.sizes(dim)]))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return (self.rows, *map(self.padded, shape))

    def common(self, dim: Dim) -> int | None:
        """The size, if every row has the same one."""
        if isinstance(dim, int):
            return dim
        return self.memo(("common", dim), lambda: s[0] if len(set(s := self.sizes(dim))) == 1 else None)

    def is_full(self, dim: Dim) -> bool:
        """Whether no row has padding along an axis of this size."""
        return self.common(dim) == self.padded(dim)

    def tensor(self, dim: Dim | Real) -> Tensor:
        """Each row's size, int64 [rows]."""
        if isinstance(dim, int):
            return torch.full((self.rows,), dim, dtype=torch.int64, device=self.device)
        return self.memo(("tensor", dim), lambda: upload(np.array(self.sizes(dim), np.int64), self.device))

    def lengths(self, dim: Dim) -> Tensor | None:
        """As `tensor`, or None where the axis has no padding."""
        return None if self.is_full(dim) else self.tensor(dim)

    def positions(self, dim: Dim) -> Tensor:
        """int64 [1, padded]: 0, 1, 2 and so on."""
        return torch.arange(self.padded(dim), dtype=torch.int64, device=self.device)[None]

    def padding(self, shape: Shape, axes: Iterable[int]) -> Tensor | None:
        """True in the padding of these axes, ready to broadcast. None where they have no padding."""
        masks = [along(self._padding(shape[k]), k, len(shape)) for k in axes if not self.is_full(shape[k])]
        return functools.reduce(torch.logical_or, masks) if masks else None

    def _padding(self, dim: Dim) -> Tensor:
        return self.memo(("padding", dim), lambda: self.positions(dim) >= self.tensor(dim)[:, None])

    def filled(self, x: Tensor, shape: Shape, axis: int, value: float) -> Tensor:
        """x with this value in the padding of one axis."""
        padding = self.padding(shape, [axis % len(shape)])
        return x if padding is None else x.masked_fill(padding, value)
