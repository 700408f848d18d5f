"""One pass over some of a plan's nodes, for a batch. Each value is float32 [rows, *padded shape].

A pass can be captured as a CUDA graph unless one of its nodes `needs_host`.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..._plan.definitions import Kind
from ..._plan.graph import Node
from ..._plan.sizes import Dim, Real
from ..host_calls import call_for_rows
from . import arithmetic, layout, loops
from .extents import Extents
from .faults import FaultLog
from .program import Program
from .tensors import corner, download, resized, upload

_SUPPLIED = (Kind.INPUT, Kind.STEP_INPUT, Kind.LOOP_INPUT, Kind.CONSTANT)
_LARGEST_SYMBOL = 2**24


class Frame:
    def __init__(
        self, program: Program, extents: Extents, values: dict[Node, Tensor], faults: FaultLog | None = None
    ) -> None:
        self.program, self.extents, self.values = program, extents, values
        self.faults = faults or FaultLog(program.codes)
        self.ceilings: dict[Node, float] = {}  # nodes known to lie in [0, ceiling), padding included
        self._results: dict[Node, list[Tensor]] = {}  # of each scan
        self._tokens: Tensor | None = None
        self._token_ceiling = math.inf

    def give_tokens(self, tokens: Tensor, ceiling: float) -> None:
        """int64 [rows], all in [0, ceiling); an infinite ceiling promises nothing."""
        self._tokens, self._token_ceiling = tokens, ceiling

    def inner(self, values: dict[Node, Tensor]) -> Frame:
        """The frame of one turn of a loop."""
        frame = copy.copy(self)
        frame.values = self.values | values
        return frame

    def __getitem__(self, node: Node) -> Tensor:
        if node not in self.values:
            if node.op == "token" and self._tokens is not None:
                self.values[node] = self._tokens.float()
            else:
                self.values[node] = self.program.constants[node].expand(self.extents.shape(node.shape))
        return self.values[node]

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.kind in _SUPPLIED:
                continue
            shape = self.extents.shape(node.shape)
            if 0 in shape and node.kind is not Kind.OPAQUE and node.definition.table is None:
                value = self._zeros(shape)
            elif node.op in arithmetic.OPERATIONS:
                value = arithmetic.OPERATIONS[node.op](node, self.extents, *(self[x] for x in node.inputs))
            else:
                value = getattr(self, f"_{node.op}")(node, *node.inputs)
            self.values[node] = value if value.shape == shape else resized(value, shape)

    def rows_of(self, node: Node) -> list[np.ndarray]:
        return unpadded(download(self[node]), node, self.extents)

    def _zeros(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.program.device)

    def _dead(self) -> np.ndarray:
        return download(self.faults.dead_rows(self.extents.rows, self.program.device))

    def _scan(self, node: Node, *operands: Node) -> Tensor:
        self._results[node] = loops.run_scan(self, node)
        return self._results[node][-1]

    def _result(self, node: Node, scan: Node) -> Tensor:
        return self._results[scan][node["index"]]

    def _element(self, node: Node, x: Node, position: Node) -> Tensor:
        return layout.element(self[x], self[position])

    def _size(self, node: Node) -> Tensor:
        values = self.extents.tensor(node["dim"])
        return (values.view(torch.float64) if isinstance(node["dim"], Real) else values).float()

    def _iota(self, node: Node) -> Tensor:
        return self.extents.positions(node.shape[0]).float().expand(self.extents.rows, -1)

    def _view(self, node: Node, x: Node) -> Tensor:
        return layout.view(node, self[x], self.extents)

    def _reshape(self, node: Node, x: Node) -> Tensor:
        return layout.reshape(node, self[x], self.extents)

    def _concat(self, node: Node, *parts: Node) -> Tensor:
        return layout.concat(node, [self[part] for part in parts], self.extents)

    def _guard(self, node: Node, x: Node) -> Tensor:
        self.faults.note(node, self[x] == 0)
        return self[x]

    def _bind(self, node: Node, x: Node) -> Tensor:
        value = self[x]
        is_size = (value >= 1) & (value <= _LARGEST_SYMBOL) & (value == value.floor())
        self.faults.note(node, ~is_size, value)
        sizes, dead = download(value), self._dead()
        sizes[dead] = 1 if dead.all() else sizes[~dead][0]
        symbols = np.column_stack([self.extents.symbols, sizes.astype(np.int64)])
        self.extents = Extents(symbols, self.program.device)
        return value

    def _host(self, node: Node, *operands: Node) -> Tensor:
        result = np.zeros(self.extents.shape(node.shape), np.float32)
        failed = self._dead()
        columns = [self.rows_of(x) for x in operands]
        alive = np.flatnonzero(~failed)
        rows = [
            ([np.array(column[row], order="C") for column in columns], self.extents.symbols[row].tolist())
            for row in alive
        ]
        with torch.inference_mode(False), torch.no_grad():
            values = call_for_rows(node["call"], rows)
        for row, value in zip(alive, values):
            shape = tuple(self.extents.sizes(dim)[row] for dim in node.shape)
            failed[row] = value is None or value.shape != shape
            if not failed[row]:
                result[row, ...][corner(shape)] = value
        if failed.any():
            self.faults.note(node, upload(failed, self.program.device))
        return upload(result, self.program.device)

    def _ceiling(self, node: Node) -> float:
        node = viewed(node)
        return self._token_ceiling if node.op == "token" else self.ceilings.get(node, math.inf)

    def _indices(self, node: Node, index: Node, count: Dim) -> Tensor:
        """int64 [rows, n], safe to read with. Rows with an index outside [0, count) are faulted."""
        rows = self.extents.rows
        if isinstance(count, int) and self._ceiling(index) <= count:
            is_token = (index.inputs[0] if index.op == "reshape" else index).op == "token"
            exact = self._tokens if is_token and self._tokens is not None else self[index].long()
            return exact.reshape(rows, -1)
        value = self[index]
        limit = count if isinstance(count, int) else self.extents.tensor(count).view(-1, *[1] * index.rank)
        outside = ~((value >= 0) & (value < limit))
        padding = self.extents.padding(index.shape, range(index.rank))
        bad = (outside if padding is None else outside & ~padding).reshape(rows, -1)
        found, where = bad.max(1, keepdim=True)
        self.faults.note(node, found[:, 0], value.reshape(rows, -1).gather(1, where)[:, 0])
        return value.masked_fill(outside, 0).long().reshape(rows, -1)

    def _gather(self, node: Node, table: Node, index: Node) -> Tensor:
        shape = self.extents.shape(node.shape)
        if 0 in self.extents.shape(index.shape):
            return self._zeros(shape)
        chosen = self._indices(node, index, table.shape[0])
        if 0 in self.extents.shape(table.shape):
            return self._zeros(shape)
        if table.op == "const":
            return self.program.constants[table].index_select(0, chosen.reshape(-1)).view(shape)
        if table.rank == 2:
            chosen = chosen[:, :, None].expand(-1, -1, shape[-1])
        return self[table].gather(1, chosen).reshape(shape)

    def _scatter(self, node: Node, base: Node, index: Node, values: Node) -> Tensor:
        if self.extents.padded(index.shape[0]) == 0:
            return self[base]
        # Padding writes to a spare element after the last.
        spare = self.extents.padded(base.shape[0])
        chosen = self.extents.filled(self._indices(node, index, base.shape[0]), index.shape, 0, spare)
        result = F.pad(self[base], (0, 1))
        if node["add"]:
            return result.scatter_add(1, chosen, self[values])[:, :spare]
        order = self.extents.positions(index.shape[0]).expand_as(chosen)
        last = chosen.new_full(result.shape, -1).scatter_reduce_(1, chosen, order, "amax")
        return torch.where(last >= 0, self[values].gather(1, last.clamp(min=0)), result)[:, :spare]

    def _linear(self, node: Node, x: Node, weight: Node, addend: Node) -> Tensor:
        matrix = self.program.weights[weight]
        return self.program.kernels.linear(self[x], matrix, self[addend], node["activation"])

    def _convolution(self, node: Node, x: Node, weight: Node, bias: Node) -> Tensor:
        filters, biases = self.program.weights[weight], self.program.constants[bias]
        options = {name: node[name] for name in ("stride", "dilation", "pool", "activation")}
        return self.program.kernels.convolution(self[x], filters, biases, **options)

    def _recurrent_step(
        self, node: Node, gates: Node, state: Node, weight: Node, bias: Node, *fused: Node
    ) -> Tensor:
        weights, constants = self.program.weights, self.program.constants
        more = (self[fused[0]], weights[fused[1]]) if fused else ()
        return self.program.kernels.recurrent_step(
            self[gates], self[state], weights[weight], constants[bias], *more, cell=node["cell"]
        )

    def _recurrent_sequence(
        self, node: Node, gates: Node, state: Node, weight: Node, bias: Node, *projection: Node
    ) -> Tensor:
        given, first = self[gates].flatten(0, -3), self[state].flatten(0, -2)
        lengths = self.extents.lengths(node.shape[-2])
        if lengths is not None and len(first) != len(lengths):
            lengths = lengths[:, None].expand(-1, len(first) // len(lengths)).reshape(-1)
        matrices, *more = (self.program.weights[x] for x in (weight, *projection))
        output = self.program.kernels.recurrent_sequence(
            given, first, matrices, self.program.constants[bias], lengths, *more, cell=node["cell"]
        )
        return output.view(self.extents.shape(node.shape))

    def _attention(self, node: Node, *operands: Node) -> Tensor:
        keys, query, energy, values, bias, mask = (self[x] for x in operands)
        lengths = self.extents.lengths(operands[0].shape[0])
        return self.program.kernels.attention(keys, query, energy, values, bias, mask, node["fill"], lengths)


def viewed(node: Node) -> Node:
    """The node whose values it shows."""
    while node.kind is Kind.VIEW:
        node = node.inputs[0]
    return node


def unpadded(array: np.ndarray, node: Node, extents: Extents) -> list[np.ndarray]:
    """Each row of a node's value, in its own shape."""
    sizes = [extents.sizes(dim) for dim in node.shape]
    return [
        np.asarray(array[row, ...][corner([max(s[row], 0) for s in sizes])]) for row in range(extents.rows)
    ]
