"""Finds the rows whose sizes do not fit a node. It runs on the host and reads no tensor."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._plan.graph import Node
from ..._plan.sizes import Dim, at_least, product
from .extents import UNDEFINED, Extents


class Condition(NamedTuple):
    """`margin` must not be negative, unless `elements` is 0."""

    margin: Dim
    elements: Dim = 1


def conditions(node: Node) -> list[Condition]:
    """What the node asks of a row's sizes, less what holds for every row."""
    found = [Condition(dim) for dim in node.shape]
    if node.op == "size":
        found.append(Condition(node["dim"] - UNDEFINED // 2))
    elif node.op == "reshape":
        excess = product(node.shape) - product(node.inputs[0].shape)
        found += [Condition(excess), Condition(-excess)]
    elif node.op == "reduce" and node["fn"] != "sum":
        found.append(Condition(node.inputs[0].shape[-1] - 1))
    elif node.op == "view":
        for axis, (origin, size) in enumerate(zip(node["start"], node.inputs[0].shape)):
            moves = [(step, n) for (a, step), n in zip(node["axes"], node.shape) if a == axis]
            low = origin + sum(step * (n - 1) for step, n in moves if step < 0)
            high = origin + sum(step * (n - 1) for step, n in moves if step > 0)
            found += [Condition(margin, product(node.shape)) for margin in (low, size - 1 - high)]
    return [c for c in dict.fromkeys(found) if not at_least(c.margin, 0)]


def misfits(required: list[Condition], extents: Extents) -> np.ndarray:
    """bool [rows]."""
    bad = np.zeros(extents.rows, bool)
    for margin, elements in required:
        if min(extents.sizes(margin)) < 0:
            bad |= (np.array(extents.sizes(margin)) < 0) & (np.array(extents.sizes(elements)) != 0)
    return bad
