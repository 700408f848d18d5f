"""A plan's start as one CUDA graph, for batches small enough that launches are most of the cost."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._plan.definitions import Kind
from ..._plan.graph import Node
from ..interface import MOST_GRAPHED_POSITIONS, Batch, Column
from ..pytorch.engine import ceiling_of, padded_input
from ..pytorch.extents import Extents
from ..pytorch.fitting import misfits
from ..pytorch.frame import Frame, viewed
from ..pytorch.program import Program
from ..pytorch.tensors import resized
from .buckets import SHORTEST, Bucket, BucketedExtents, Dims
from .device import Gpu
from .graphs import Graph, Graphs
from .sampler import send


def _copied(x: Tensor) -> Tensor:
    """A copy in which what was broadcast still is."""
    if 0 not in x.stride():
        return x.clone()
    return x[tuple(slice(None if stride else 1) for stride in x.stride())].clone().expand(x.shape)


class StartGraph(Graph):
    def __init__(
        self, gpu: Gpu, program: Program, dims: Dims, shape: Bucket, ceilings: tuple[float, ...]
    ) -> None:
        self._gpu, self._program, self._dims, self._shape = gpu, program, dims, shape
        self._ceilings = dict(zip(program.plan.inputs, ceilings))
        self._table = dims.new_table(shape, gpu.device)
        extents = BucketedExtents(dims, shape, self._table)
        self._inputs = {
            node: torch.zeros(extents.shape(node.shape), dtype=torch.float32, device=gpu.device)
            for node in program.plan.inputs
        }
        self._outputs = (*program.kept, *program.plan.outputs)
        held = (*self._inputs, *self._outputs)
        self.memory_bytes = sum(4 * math.prod(extents.shape(node.shape)) for node in held)

    def _launch(self) -> tuple[dict[Node, Tensor], Tensor | None]:
        extents = BucketedExtents(self._dims, self._shape, self._table)
        frame = Frame(self._program, extents, dict(self._inputs))
        frame.ceilings = self._ceilings
        frame.run(self._program.plan.start_nodes)
        return {node: frame[node] for node in self._outputs}, frame.faults.table

    def capture(self) -> None:
        self._replay, self._replayed = self._gpu.capture(self._launch)

    def run(self, batch: Batch, extents: Extents) -> Frame:
        if self._table.numel():
            send(self._table, self._dims.table_of(extents, self._shape))
        for (node, buffer), column in zip(self._inputs.items(), batch.columns):
            send(buffer, padded_input(column, node, extents, tuple(buffer.shape)))
        if self.is_captured:
            self._replay()
            results, faults = self._replayed
        else:
            results, faults = self._launch()
            self.uncaptured_runs += 1
        values = {node: _copied(resized(x, extents.shape(node.shape))) for node, x in results.items()}
        frame = Frame(self._program, extents, values)
        frame.faults.table = None if faults is None else faults[:, : extents.rows].clone()
        return frame


class GraphedStart:
    def __init__(self, program: Program, graphs: Graphs) -> None:
        self._program, self._graphs, nodes = program, graphs, program.plan.start_nodes
        self._dims = Dims(nodes)
        # torch warns of an empty graph.
        computes = any(node.kind is Kind.COMPUTE or node.kind is Kind.EFFECT for node in nodes)
        self.is_possible = computes and not any(node.definition.needs_host(node) for node in nodes)
        lookups = [
            (node.inputs[k], node.inputs[1]) for node in nodes if (k := node.definition.table) is not None
        ]
        self._table_sizes = sorted({n for table, _ in lookups if isinstance(n := table.shape[0], int)})
        self._ids = {viewed(index) for _, index in lookups}

    def _ceiling(self, node: Node, column: Column) -> float:
        """Ids that the host has found to fit a table need no check on the device."""
        found = ceiling_of(column) if node in self._ids else math.inf
        return next((size for size in self._table_sizes if size >= found), math.inf)

    def _positions(self, extents: Extents) -> int:
        inputs = self._program.plan.inputs
        lengths = ([extents.padded(dim) for dim in x.shape if not isinstance(dim, int)] for x in inputs)
        return extents.rows * max(map(math.prod, lengths), default=1)

    def run(self, batch: Batch) -> Frame | None:
        """None where this batch is better, or can only be, run at its own sizes."""
        program = self._program
        extents = Extents(batch.symbols.copy(), program.device)
        if not self.is_possible or self._positions(extents) > MOST_GRAPHED_POSITIONS:
            return None
        if any(misfits(required, extents).any() for required in program.conditions.values()):
            return None
        # A stream's single frames are too common to pad.
        shape = self._dims.bucket_of(extents, 1 if (batch.symbols == 1).all() else SHORTEST)
        key = (shape, tuple(map(self._ceiling, program.plan.inputs, batch.columns)))
        with self._graphs.gpu.borrowed():
            graph = self._graphs.get(key, lambda: StartGraph(self._graphs.gpu, program, self._dims, *key))
            self._graphs.capture_if_due(graph)
            return graph.run(batch, extents)
