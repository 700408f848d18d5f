"""The operations that only move elements. Where padding is in the way, they gather by an index map.

Every index is clamped: what is read for padding, or for a row that does not fit, is never used.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._plan.graph import Node
from ..._plan.sizes import Shape
from .extents import Extents
from .tensors import along, per_row


def _take(x: Tensor, indices: list[Tensor], node: Node, extents: Extents) -> Tensor:
    rows = torch.arange(extents.rows, dtype=torch.int64, device=x.device)
    return x[(per_row(rows, node.rank), *indices)].expand(extents.shape(node.shape))


def view(node: Node, x: Tensor, extents: Extents) -> Tensor:
    shape = extents.shape(node.shape)
    if x.numel() == 0:
        return x.new_zeros(shape)
    starts = extents.memo(("starts", node), lambda: _strided_starts(node, extents))
    if starts is None:
        return _take(x, extents.memo(node, lambda: _view_indices(node, extents)), node, extents)
    strides = x.stride()
    offset = x.storage_offset() + sum(start * stride for start, stride in zip(starts, strides[1:]))
    moves = [0 if axis < 0 else step * strides[axis + 1] for axis, step in node["axes"]]
    return x.as_strided(shape, (strides[0], *moves), offset)


def _strided_starts(node: Node, extents: Extents) -> list[int] | None:
    """The view's start, if strides alone can describe it within the padded input."""
    starts = []
    for axis, (origin, size) in enumerate(zip(node["start"], node.inputs[0].shape)):
        spans = [
            step * (extents.padded(n) - 1) for (a, step), n in zip(node["axes"], node.shape) if a == axis
        ]
        start = extents.common(origin)
        if start is None or start < 0 or start + sum(spans) >= extents.padded(size):
            return None
        starts.append(start)
    return None if any(axis >= 0 and step < 0 for axis, step in node["axes"]) else starts


def _view_indices(node: Node, extents: Extents) -> list[Tensor]:
    indices = []
    for axis, (origin, size) in enumerate(zip(node["start"], node.inputs[0].shape)):
        index = per_row(extents.tensor(origin), node.rank)
        for k, (moved, step) in enumerate(node["axes"]):
            if moved == axis:
                index = index + step * along(extents.positions(node.shape[k]), k, node.rank)
        indices.append(index.clamp(0, extents.padded(size) - 1))
    return indices


def reshape(node: Node, x: Tensor, extents: Extents) -> Tensor:
    shape = extents.shape(node.shape)
    if x.numel() == 0:
        return x.new_zeros(shape)
    if extents.memo(("plain", node), lambda: _keeps_padding_apart(node.inputs[0].shape, node.shape, extents)):
        return x.reshape(shape)
    return _take(x, extents.memo(node, lambda: _reshape_indices(node, extents)), node, extents)


def _keeps_padding_apart(before: Shape, after: Shape, extents: Extents) -> bool:
    """Whether reshaping the padded tensor is right: of the axes that change, only the first is padded."""
    old, new = ([dim for dim in shape if dim != 1] for shape in (before, after))
    for end in (0, -1):
        while old and new and old[end] == new[end]:
            del old[end], new[end]
    same_count = math.prod(map(extents.padded, old)) == math.prod(map(extents.padded, new))
    return same_count and all(map(extents.is_full, old[1:] + new[1:]))


def _reshape_indices(node: Node, extents: Extents) -> list[Tensor]:
    flat = per_row(extents.tensor(0), node.rank)
    for k, dim in enumerate(node.shape):
        flat = flat * per_row(extents.tensor(dim), node.rank) + along(extents.positions(dim), k, node.rank)
    indices = []
    for dim in reversed(node.inputs[0].shape):
        size = per_row(extents.tensor(dim).clamp(min=1), node.rank)
        indices.append(flat % size)
        flat = flat // size
    return indices[::-1]


def concat(node: Node, parts: list[Tensor], extents: Extents) -> Tensor:
    axis = node["axis"]
    joined, leading = torch.cat(parts, axis + 1), [part.shape[axis] for part in node.inputs[:-1]]
    if joined.numel() == 0 or all(map(extents.is_full, leading)):
        return joined

    def skip_padding() -> Tensor:
        positions = index = extents.positions(node.shape[axis])
        end = extents.tensor(0)[:, None]
        for dim in leading:
            size = extents.tensor(dim)[:, None]
            end = end + size
            index = index + (positions >= end) * (extents.padded(dim) - size)
        return along(index.clamp(0, joined.shape[axis + 1] - 1), axis, node.rank)

    return joined.gather(axis + 1, extents.memo(node, skip_padding).expand(extents.shape(node.shape)))


def element(x: Tensor, position: Tensor) -> Tensor:
    return x[torch.arange(len(x), dtype=torch.int64, device=x.device), position.long()]
