"""Finds the rows whose sizes do not fit a node. It runs on the host and reads no tensor."""

from __future__ import annotations

import numpy as np

from ..._plan import ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim
from .extents import UNDEFINED, Extents


def conditions(node: Node) -> list[Dim]:
    """The sizes that must not be negative. A `size` node's own may be, but must not divide by zero."""
    return [node["dim"] - UNDEFINED // 2] if node.op == "size" else ops.conditions(node)


def misfits(required: list[Dim], extents: Extents) -> np.ndarray:
    """bool [rows]."""
    bad = np.zeros(extents.rows, bool)
    for size in required:
        if min(extents.sizes(size)) < 0:
            bad |= np.array(extents.sizes(size)) < 0
    return bad
