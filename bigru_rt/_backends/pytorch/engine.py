"""The engine: runs a plan's start, and hands the decoding to a session."""

from __future__ import annotations

import math

import numpy as np
import torch

from ..._plan.graph import Node, Plan
from ..interface import Batch, Column, Decoded, Fault, Request, flat
from .extents import Extents
from .fitting import misfits
from .frame import Frame, unpadded
from .kernels import Kernels
from .plan_stepper import Start, TorchStepper
from .program import Program
from .session import SteppedSession
from .tensors import corner, download, isolated, upload


def flattened(batch: Batch) -> Batch:
    """With each column as one float32 array."""
    return Batch(batch.symbols, [np.ascontiguousarray(flat(column), np.float32) for column in batch.columns])


def padded_input(column: Column, node: Node, extents: Extents, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of the rows' elements, laid out in `shape` with zeros around them."""
    sizes = [extents.sizes(dim) for dim in node.shape]
    elements, result = np.ravel(column), np.zeros(shape, np.float32)
    if all(len(set(size)) == 1 for size in sizes):
        common = (extents.rows, *(size[0] for size in sizes))
        result[corner(common)] = elements.reshape(common)
        return result
    end = 0
    for row, own in enumerate(zip(*sizes)):
        begin, end = end, end + math.prod(own)
        result[row][corner(own)] = elements[begin:end].reshape(own)
    return result


def ceiling_of(ids: Column) -> float:
    """A number above all the ids; infinite if one is negative or NaN. It spares a check on the device."""
    return float(np.floor(np.max(ids, initial=0))) + 1 if np.min(ids, initial=0) >= 0 else math.inf


class TorchEngine:
    def __init__(
        self, plan: Plan, device: str = "cpu", precision: str = "float32", kernels: Kernels | None = None
    ) -> None:
        self.device = torch.device(device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        with isolated(self.device):
            self.program = Program(plan, self.device, precision, kernels or Kernels())

    def describe(self) -> list[str]:
        return [f"backend: PyTorch {torch.__version__} on {self.device}, {self.program.precision} weights"]

    def forward(self, batch: Batch) -> tuple[list[Column], list[Fault]]:
        outputs: list[Column] = []
        with isolated(self.device):
            frame = self._start(flattened(batch))
            for node in self.program.plan.outputs:
                rows = unpadded(download(frame[node]), node, frame.extents)
                agree = len({row.shape for row in rows}) == 1
                outputs.append(np.stack(rows) if agree else [row.copy() for row in rows])
            return outputs, frame.faults.read(frame.extents)

    def prefill(self, batch: Batch, keep_tokens: bool = False) -> tuple[SteppedSession, list[Fault]]:
        stepper, faults = self._prefill(batch)
        return self._session(stepper, keep_tokens, keeps_state=True), faults

    def _prefill(self, batch: Batch) -> tuple[TorchStepper, list[Fault]]:
        plan = self.program.plan
        with isolated(self.device):
            frame = self._start(flattened(batch))
            extents, faults = frame.extents, frame.faults.read(frame.extents)
            start = Start(extents, {node: frame[node] for node in self.program.kept})
            slots = [frame[node] for node in plan.outputs] or [
                torch.zeros(extents.shape(slot.shape), dtype=torch.float32, device=self.device)
                for slot in plan.slots
            ]
        dead = np.zeros(extents.rows, bool)
        dead[[fault.row for fault in faults]] = True
        return TorchStepper(self.program, start, slots, dead), faults

    def generate(self, batch: Batch, request: Request) -> Decoded:
        stepper, faults = self._prefill(batch)
        session = self._session(stepper, keep_tokens=False, keeps_state=False)
        session.begin(request)
        decoded = session.decode()
        return decoded._replace(faults=sorted(faults + decoded.faults))

    def _session(self, stepper: TorchStepper, keep_tokens: bool, keeps_state: bool) -> SteppedSession:
        """Without `keeps_state`, nobody looks at the rows after they have been decoded."""
        return SteppedSession(stepper, keep_tokens)

    def _start(self, batch: Batch) -> Frame:
        program, plan = self.program, self.program.plan
        frame = Frame(program, Extents(batch.symbols.copy(), self.device), {})
        for node, column in zip(plan.inputs, batch.columns):
            array = padded_input(column, node, frame.extents, frame.extents.shape(node.shape))
            frame.values[node], frame.ceilings[node] = upload(array, self.device), ceiling_of(column)
        for node in plan.start_nodes:
            self._check_fit(node, frame)
            frame.run([node])
        for node in program.conditions:
            if node in plan.varying or node.loops:
                self._check_fit(node, frame)
        return frame

    def _check_fit(self, node: Node, frame: Frame) -> None:
        if node in self.program.conditions:
            bad = misfits(self.program.conditions[node], frame.extents)
            if bad.any():
                frame.faults.note(node, upload(bad, self.device), misfit=True)
