"""Finds the rows whose sizes do not fit a node. It runs on the host and reads no tensor."""

from __future__ import annotations

import numpy as np

from ..._plan import ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim, is_polynomial, real, to_int
from .extents import Extents


def conditions(node: Node) -> list[Dim]:
    """The sizes that must have a value, and not a negative one."""
    if node.op == "size":
        return [to_int(real("eq", node["dim"], 0))]  # 0 or 1 wherever the number has a value
    may_lack_value = [dim for dim in node.shape if not is_polynomial(dim)]
    return [*dict.fromkeys(ops.conditions(node) + may_lack_value)]


def misfits(required: list[Dim], extents: Extents) -> np.ndarray:
    """bool [rows]."""
    bad = np.zeros(extents.rows, bool)
    for size in required:
        if min(extents.sizes(size)) < 0:
            bad |= np.array(extents.sizes(size)) < 0
    return bad
