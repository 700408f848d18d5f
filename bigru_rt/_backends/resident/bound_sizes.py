"""Sizes that a plan reads from its inputs, such as a packed sequence's lengths. The host works them out."""

from __future__ import annotations

import math

import numpy as np

from ..._plan.evaluate import evaluate_nodes
from ..._plan.graph import Node, Plan, ordered
from ..._plan.ops import concrete
from ..interface import Batch, flat
from .instructions import Unsupported

_LARGEST = 2**24


class BoundSizes:
    def __init__(self, plan: Plan) -> None:
        self._binds = [node for node in plan.effects if node.op == "bind"]
        self._nodes = ordered(self._binds)
        self._inputs = [(k, node) for k, node in enumerate(plan.inputs) if node in self._nodes]
        if any(
            node.weights or node.loops or node.definition.needs_host(node)
            for node in {*self._nodes} - {*self._binds}
        ):
            raise Unsupported("a size that the model computes")

    def symbols_of(self, batch: Batch) -> np.ndarray | None:
        """All of each row's symbols. None if a row has a fault."""
        if not self._binds:
            return batch.symbols
        rows: list[list[int]] = batch.symbols.tolist()
        columns = [(node, flat(batch.columns[k])) for k, node in self._inputs]
        ends = [0] * len(columns)
        for symbols in rows:
            values: dict[Node, np.ndarray] = {}
            for k, (node, column) in enumerate(columns):
                shape = concrete(node.shape, symbols)
                begin, ends[k] = ends[k], ends[k] + math.prod(shape)
                values[node] = column[begin : ends[k]].reshape(shape).astype(np.float32)
            try:
                evaluate_nodes(self._nodes, values, symbols, np.float32)
            except (ArithmeticError, IndexError, ValueError):
                return None
            if any(values[bind.inputs[0]] % 1 or values[bind.inputs[0]] > _LARGEST for bind in self._binds):
                return None
        return np.array(rows, np.int64)
