"""Each row's first fault, kept on the device so that noting one never waits for it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..._plan.graph import Node
from ..interface import Cause, Fault
from .extents import Extents
from .tensors import download


class FaultLog:
    """`table` is float32 [2, rows], made when first needed: a code (0 for none), and the index at fault.

    The code is the node's place in the plan, from 1; its negative says that the sizes did not fit.
    """

    def __init__(self, codes: dict[Node, int], table: Tensor | None = None) -> None:
        self._codes, self.table = codes, table
        self.active: Tensor | None = None  # in a loop, the rows that have not finished it

    def note(self, node: Node, bad: Tensor, index: Tensor | None = None, misfit: bool = False) -> None:
        if self.table is None:
            self.table = torch.zeros((2, len(bad)), dtype=torch.float32, device=bad.device)
        codes, indices = self.table
        fresh = bad & (codes == 0) if self.active is None else bad & (codes == 0) & self.active
        codes.masked_fill_(fresh, -self._codes[node] if misfit else self._codes[node])
        if index is not None:
            torch.where(fresh, index, indices, out=indices)

    def dead_rows(self, rows: int, device: torch.device) -> Tensor:
        """The rows whose values no longer matter, for now or for good."""
        dead = (
            torch.zeros(rows, dtype=torch.bool, device=device) if self.table is None else self.table[0] != 0
        )
        return dead if self.active is None else dead | ~self.active

    def read(self, extents: Extents) -> list[Fault]:
        if self.table is None:
            return []
        codes, indices = download(self.table)[:, : extents.rows]
        rows = np.flatnonzero(codes).tolist()
        nodes = list(self._codes) if rows else []
        return [described(nodes, int(codes[row]), indices[row], row, extents) for row in rows]


def described(nodes: Sequence[Node], code: int, index: float, row: int, extents: Extents) -> Fault:
    node = nodes[abs(code) - 1]
    if code < 0:
        return Fault(row, Cause.SHAPE, f"{node} does not fit")
    if node.op == "bind":
        return Fault(row, Cause.SHAPE, f"a size read from a tensor is {index:g}")
    if node.definition.table is not None:
        count = extents.sizes(node.inputs[node.definition.table].shape[0])[row]
        return Fault(row, Cause.INDEX, value=float(index), size=count)
    return Fault(row, Cause.GUARD, node["reason" if node.op == "guard" else "label"])
