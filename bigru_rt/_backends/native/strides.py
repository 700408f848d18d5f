"""Strided tensors whose sizes are expressions: how views and most reshapes cost nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..._plan.definitions import Kind
from ..._plan.graph import Node
from ..._plan.sizes import Dim, Shape, product
from .program import Space


@dataclass(eq=False)
class Buffer:
    size: Dim
    space: Space
    value: np.ndarray | None = None  # of a constant
    node: Node | None = None  # the plan's constant that it is


def dense_strides(shape: Shape, last: Dim = 1) -> Shape:
    return tuple(product(shape[axis + 1 :]) * last for axis in range(len(shape)))


@dataclass(frozen=True)
class Strided:
    buffer: Buffer
    offset: Dim
    sizes: Shape
    strides: Shape

    @staticmethod
    def filling(buffer: Buffer, shape: Shape) -> Strided:
        return Strided(buffer, 0, shape, dense_strides(shape))

    @property
    def is_contiguous(self) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.sizes, self.strides, dense_strides(self.sizes)))

    @property
    def has_dense_vectors(self) -> bool:
        return not self.sizes or self.sizes[-1] == 1 or self.strides[-1] == 1

    def is_same_as(self, other: Strided) -> bool:
        return (self.buffer, self.offset, self.sizes) == (other.buffer, other.offset, other.sizes) and all(
            n == 1 or a == b for n, a, b in zip(self.sizes, self.strides, other.strides)
        )

    def with_axis(self, axis: int) -> Strided:
        """With a new axis of size 1, which gets this index."""
        sizes, strides = ((*x[:axis], 1, *x[axis:]) for x in (self.sizes, self.strides))
        return replace(self, sizes=sizes, strides=strides)

    def narrowed(self, axis: int, start: Dim, size: Dim) -> Strided:
        sizes = (*self.sizes[:axis], size, *self.sizes[axis + 1 :])
        return replace(self, offset=self.offset + start * self.strides[axis], sizes=sizes)

    def selected(self, axis: int, index: Dim) -> Strided:
        axis %= len(self.sizes)
        sizes, strides = ((*x[:axis], *x[axis + 1 :]) for x in (self.sizes, self.strides))
        return Strided(self.buffer, self.offset + index * self.strides[axis], sizes, strides)

    def viewed(self, view: Node) -> Strided:
        offset = self.offset + sum(start * stride for start, stride in zip(view["start"], self.strides))
        strides = tuple(0 if axis < 0 else step * self.strides[axis] for axis, step in view["axes"])
        return Strided(self.buffer, offset, view.shape, strides)

    def reshaped(self, shape: Shape) -> Strided | None:
        """The same elements in another shape, or None where that takes a copy."""
        runs: list[tuple[Dim, Dim]] = []  # the size and stride of each run of axes that walk as one
        for size, stride in zip(self.sizes, self.strides):
            if size != 1:
                joins = bool(runs) and runs[-1][1] == size * stride
                runs.append((runs.pop()[0] * size if joins else size, stride))
        strides: Shape = ()
        end = len(shape)
        for size, stride in reversed(runs[1:]):
            begin = next((i for i in reversed(range(end)) if product(shape[i:end]) == size), None)
            if begin is None:
                return None
            strides, end = dense_strides(shape[begin:end], stride) + strides, begin
        outermost = dense_strides(shape[:end], runs[0][1] if runs else 1)
        return Strided(self.buffer, self.offset, shape, outermost + strides)


def keeps_order(node: Node) -> bool:
    """Whether the node is all of its input's elements, in their order."""
    if node.kind is not Kind.VIEW or product(node.shape) != product(node.inputs[0].shape):
        return False
    if node.op == "reshape":
        return True
    viewed = Strided.filling(Buffer(0, Space.STEP), node.inputs[0].shape).viewed(node)
    return viewed.offset == 0 and viewed.is_contiguous
