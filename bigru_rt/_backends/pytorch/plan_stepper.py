"""The state of a batch that runs a plan."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..._plan.graph import Node
from ..._plan.ops import concrete
from ..interface import Slots
from .extents import Extents
from .frame import Frame, unpadded
from .program import Program
from .stepper import Stepped, Stepper, Want
from .tensors import corner, download, isolated, upload


class Start(NamedTuple):
    """What the steps read of the start's results."""

    extents: Extents
    values: dict[Node, Tensor]


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """A value that is the same for every row is not copied."""
    return x[:1].expand(len(index), *x.shape[1:]) if x.stride(0) == 0 else x.index_select(0, index)


class TorchStepper(Stepper):
    """Tensors are replaced and never written to, so copies of the rows can share them."""

    def __init__(self, program: Program, start: Start, slots: list[Tensor], dead: np.ndarray) -> None:
        super().__init__(program.vocab, dead)
        self.program, self.slots = program, slots
        self.fed = np.zeros(len(dead), bool)
        self._start = start
        self._origins = np.arange(len(dead))  # each row's place in `_start`
        self._recent = (self._origins, start)

    def select(self, rows: np.ndarray) -> Self:
        chosen = copy.copy(self)
        chosen.dead, chosen.fed, chosen._origins = self.dead[rows], self.fed[rows], self._origins[rows]
        with isolated(self.program.device):
            index = upload(np.asarray(rows, np.int64), self.program.device)
            chosen.slots = [slot.index_select(0, index) for slot in self.slots]
        return chosen

    def start_of(self, rows: np.ndarray) -> Start:
        """The start's results for these rows. The same rows usually come back on the next step."""
        origins = self._origins[rows]
        if not np.array_equal(origins, self._recent[0]):
            index = upload(origins, self.program.device)
            values = {node: take_rows(value, index) for node, value in self._start.values.items()}
            self._recent = (origins, Start(self._start.extents.select(origins), values))
        return self._recent[1]

    def slots_of(self, rows: np.ndarray) -> list[Tensor]:
        if len(rows) == len(self):
            return self.slots
        index = upload(rows, self.program.device)
        return [slot.index_select(0, index) for slot in self.slots]

    def replace_slots(self, rows: np.ndarray, values: list[Tensor]) -> None:
        if len(rows) < len(self):
            index = upload(rows, self.program.device)
            values = [slot.index_copy(0, index, value) for slot, value in zip(self.slots, values)]
        self.slots = values

    def advance(self, rows: np.ndarray, tokens: np.ndarray, want: Want) -> Stepped:
        fresh = ~self.fed[rows] & (self.program.plan.first is not None)
        with isolated(self.program.device):
            if fresh.all() or not fresh.any():
                return self._advance(rows, tokens, want, bool(fresh[0]))
            a, b = (self._advance(rows[fresh == f], tokens[fresh == f], want, f) for f in (True, False))
            order = np.argsort(np.argsort(~fresh, kind="stable"))

            def merged(x: Tensor | None, y: Tensor | None) -> Tensor | None:
                return None if x is None or y is None else torch.cat([x, y])[upload(order, x.device)]

            both = [*(a.attention or ()), *(b.attention or ())]
            attention = [both[k] for k in order] if len(both) == len(order) else None
            faults = sorted([*a.faults, *b.faults])
            return Stepped(merged(a.scores, b.scores), merged(a.logits, b.logits), attention, faults)

    def _advance(self, rows: np.ndarray, tokens: np.ndarray, want: Want, first: bool) -> Stepped:
        program, step = self.program, self.program.step(first)
        extents, kept = self.start_of(rows)
        frame = Frame(program, extents, kept | dict(zip(program.plan.slots, self.slots_of(rows))))
        ceiling = int(tokens.max()) + 1 if tokens.min() >= 0 else math.inf
        frame.give_tokens(upload(tokens, program.device), ceiling)
        frame.run(program.schedule(first, want))
        self.replace_slots(rows, [frame[node] for node in step.updates])
        self.fed[rows] = True
        return Stepped(
            frame[step.scores] if Want.SCORES in want else None,
            frame[step.logits] if Want.LOGITS in want else None,
            frame.rows_of(step.attention) if Want.ATTENTION in want and step.attention is not None else None,
            [fault._replace(row=int(rows[fault.row])) for fault in frame.faults.read(extents)],
        )

    def read_slots(self) -> list[Slots]:
        extents = self._start.extents.select(self._origins)
        slots = zip(self.slots, self.program.plan.slots)
        columns = [unpadded(download(value), slot, extents) for value, slot in slots]
        return [[c[row].copy() for c in columns] if fed else None for row, fed in enumerate(self.fed)]

    def write_slots(self, slots: Sequence[Slots]) -> None:
        if len(slots) != len(self):
            raise ValueError(f"the saved state has {len(slots)} rows, not {len(self)}")
        arrays = [download(slot) for slot in self.slots]
        for row, saved in enumerate(slots):
            if saved is None or self.dead[row]:
                continue
            symbols = self._start.extents.symbols[self._origins[row]].tolist()
            shapes = [concrete(slot.shape, symbols) for slot in self.program.plan.slots]
            if (found := [np.shape(value) for value in saved]) != shapes:
                raise ValueError(f"row {row}'s saved state has the shapes {found}, not {shapes}")
            for array, value, shape in zip(arrays, saved, shapes):
                array[row, ...][corner(shape)] = value
        self.slots = [upload(array, self.program.device) for array in arrays]
        self.fed |= np.array([saved is not None for saved in slots], bool)
