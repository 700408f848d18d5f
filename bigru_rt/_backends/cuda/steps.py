"""Decoder steps, sampling included, as CUDA graphs over fixed buffers."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._plan.graph import Node
from ..interface import Finish
from ..pytorch.extents import Extents
from ..pytorch.faults import FaultLog
from ..pytorch.frame import Frame
from ..pytorch.plan_stepper import Start
from ..pytorch.program import Program
from ..pytorch.stepper import Want
from ..pytorch.tensors import copy_corner, resized
from .buckets import SHORTEST, Bucket, BucketedExtents, Dims, bucket
from .device import Gpu
from .graphs import Graph
from .sampler import Needs, SamplerState, send

STEPS_A_GRAPH = 8
_FREE_POSITIONS, _FREE_LENGTH = 4096, 128


def shortest_length(rows: int) -> int:
    """A step of few rows takes about as long with more padding, so one graph serves all the usual lengths."""
    return min(max(_FREE_POSITIONS // bucket(rows), SHORTEST), _FREE_LENGTH)


class Variant(NamedTuple):
    """All that is baked into a graph."""

    shape: Bucket
    needs: Needs
    token_ceiling: float
    freezes: bool  # finished rows keep their slots; it costs launches, and `generate` has no use for it
    ranks_only: bool  # the logits may be off by a constant


class StepGraphs(Graph):
    def __init__(self, gpu: Gpu, program: Program, dims: Dims, variant: Variant) -> None:
        self._gpu, self._program, self._dims, self._variant = gpu, program, dims, variant
        self._table = dims.new_table(variant.shape, gpu.device)
        extents = BucketedExtents(dims, variant.shape, self._table)

        def buffer(node: Node) -> Tensor:
            return torch.zeros(extents.shape(node.shape), dtype=torch.float32, device=gpu.device)

        step = program.step(first=False)
        self._logits = step.ranking if variant.ranks_only else step.logits
        self._nodes = program.plan.step_nodes([*step.guards, *step.updates, self._logits])
        read = {*step.guards, *step.updates, self._logits, *(x for node in self._nodes for x in node.inputs)}
        self._kept = {node: buffer(node) for node in program.kept if node in read}
        self._slots = [buffer(slot) for slot in program.plan.slots]
        self.sampler = SamplerState(gpu, variant.shape.rows, program.vocab, variant.needs)
        self.owner: object = None  # whose rows are loaded
        buffers = (*self._kept.values(), *self._slots)
        self.memory_bytes = self.sampler.memory_bytes + sum(x.nbytes for x in buffers)

    def capture(self) -> None:
        self._many, self._one = (
            self._gpu.capture(functools.partial(self._steps, n))[0] for n in (STEPS_A_GRAPH, 1)
        )

    @staticmethod
    def dims_of(program: Program) -> Dims:
        step = program.step(first=False)
        return Dims([*program.schedule(False, Want.LOGITS), *program.plan.slots, *step.guards, *step.updates])

    def _steps(self, count: int) -> None:
        program, sampler, slots = self._program, self.sampler, self._slots
        extents = BucketedExtents(self._dims, self._variant.shape, self._table)
        for _ in range(count):
            values = self._kept | dict(zip(program.plan.slots, slots))
            frame = Frame(program, extents, values, FaultLog(program.codes, sampler.faults))
            frame.give_tokens(sampler.tokens, self._variant.token_ceiling)
            frame.run(self._nodes)
            updates = [frame[node] for node in program.step(first=False).updates]
            if self._variant.freezes and slots:
                runs = sampler.finish == int(Finish.RUNNING)
                updates = [
                    torch.where(runs.view(-1, *[1] * (new.ndim - 1)), new, old)
                    for new, old in zip(updates, slots)
                ]
            slots = updates
            sampler.draw(frame[self._logits])
        # An update may be a view of a slot's buffer, and must be read before any buffer is written.
        buffers = {slot.untyped_storage().data_ptr() for slot in self._slots}
        slots = [x.clone() if x.untyped_storage().data_ptr() in buffers else x for x in slots]
        for target, value in zip(self._slots, slots):
            target.copy_(value)

    def load(self, start: Start, slots: list[Tensor]) -> None:
        if self._table.numel():
            send(self._table, self._dims.table_of(start.extents, self._variant.shape))
        for node, target in self._kept.items():
            copy_corner(target, start.values[node])
        for target, value in zip(self._slots, slots):
            copy_corner(target, value)

    def run(self, steps: int) -> None:
        """Queues the steps without waiting for them."""
        if not self.is_captured:
            self._steps(steps)
            self.uncaptured_runs += steps / STEPS_A_GRAPH
            return
        for replay in [self._many] * (steps // STEPS_A_GRAPH) + [self._one] * (steps % STEPS_A_GRAPH):
            replay()

    def slots_for(self, extents: Extents) -> list[Tensor]:
        pairs = zip(self._slots, self._program.plan.slots)
        return [resized(value, extents.shape(slot.shape)).clone() for value, slot in pairs]
