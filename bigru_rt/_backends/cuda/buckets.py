"""Rounds a batch's sizes up, so that one captured graph serves many batches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._plan.graph import Node, with_bodies
from ..._plan.sizes import Dim, Real, Size
from ..pytorch.extents import Extents, size_for

SHORTEST = 8


def bucket(n: int) -> int:
    """Powers of two up to 16, then also the points halfway between them. 0 stays 0."""
    power = 1 << (n - 1).bit_length() if n > 0 else 0
    return power * 3 // 4 if power > 16 and n <= power * 3 // 4 else power


class Bucket(NamedTuple):
    rows: int
    padded: tuple[int, ...]  # one for each of `Dims.axes`


class Dims:
    """The run-time sizes that some nodes use. A graph reads them from a table, int64 [sizes, rows]."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        nodes = list(with_bodies(nodes))
        axes = (dim for node in nodes for x in (node, *node.inputs) for dim in x.shape)
        others = (dim for node in nodes for dim in (*node.attrs.get("start", ()), node.attrs.get("dim")))
        self.axes = [dim for dim in dict.fromkeys(axes) if isinstance(dim, Size)]
        self.all = [dim for dim in dict.fromkeys([*self.axes, *others]) if isinstance(dim, (Size, Real))]

    def bucket_of(self, extents: Extents, shortest: int = SHORTEST) -> Bucket:
        # Rounding the symbols, not the sizes, keeps sums such as `context + length` exact.
        rounded = tuple(bucket(max(n, shortest)) for n in extents.symbols.max(0).tolist())
        pairs = ((size_for(dim, rounded), max(0, *extents.sizes(dim))) for dim in self.axes)
        return Bucket(
            bucket(extents.rows), tuple(n if n >= needed else bucket(needed) for n, needed in pairs)
        )

    def new_table(self, shape: Bucket, device: torch.device) -> Tensor:
        return torch.zeros((len(self.all), shape.rows), dtype=torch.int64, device=device)

    def table_of(self, extents: Extents, shape: Bucket) -> np.ndarray:
        table = np.zeros((len(self.all), shape.rows), np.int64)
        for line, dim in zip(table, self.all):
            line[: extents.rows] = extents.sizes(dim)
        return table


class BucketedExtents(Extents):
    """Knows no size on the host, so nothing about one batch can be baked into a graph."""

    def __init__(self, dims: Dims, shape: Bucket, table: Tensor) -> None:
        super().__init__(np.empty((shape.rows, 0), np.int64), table.device)
        self._padded: dict[Dim, int] = dict(zip(dims.axes, shape.padded))
        self._tensors: dict[Dim | Real, Tensor] = dict(zip(dims.all, table))

    def padded(self, dim: Dim) -> int:
        return dim if isinstance(dim, int) else self._padded[dim]

    def common(self, dim: Dim) -> int | None:
        return dim if isinstance(dim, int) else None

    def tensor(self, dim: Dim | Real) -> Tensor:
        return super().tensor(dim) if isinstance(dim, int) else self._tensors[dim]
