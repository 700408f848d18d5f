"""A scan for a batch. All rows take every turn, and those that have finished keep what they had."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._plan.graph import Node, body_of
from ..._plan.ops import Loop
from .tensors import along, per_row

if TYPE_CHECKING:
    from .frame import Frame


def _where(active: Tensor | None, new: Tensor, old: Tensor | float) -> Tensor:
    return new if active is None else torch.where(per_row(active, new.dim() - 1), new, old)


def run_scan(outer: Frame, scan: Node) -> list[Tensor]:
    """The values of the scan's results."""
    loop, body, extents = Loop.of(scan), body_of(scan), outer.extents
    lengths, longest = extents.tensor(loop.length), extents.padded(loop.length)
    states = {state: outer[state.inputs[1]] for state in loop.updates}
    outputs: list[list[Tensor]] = [[] for _ in loop.outputs]
    turns, around = lengths, outer.faults.active
    for turn in range(longest):
        active = None if loop.stop is None and extents.is_full(loop.length) else turn < turns
        position = (
            (lengths - 1 - turn).clamp(min=0) if loop.position["reverse"] else torch.full_like(lengths, turn)
        )
        if active is not None:
            outer.faults.active = active if around is None else active & around
        frame = outer.inner(states | {loop.position: position.float()})
        frame.run(body)
        states = {state: _where(active, frame[loop.updates[state]], old) for state, old in states.items()}
        for values, node in zip(outputs, loop.outputs):
            values.append(_where(active, frame[node], 0.0))
        if loop.stop is not None:
            has_ended = (frame[loop.stop] != 0) | frame.faults.dead_rows(extents.rows, extents.device)
            turns = torch.where(has_ended, turns.clamp(max=turn + 1), turns)
            if not (turns > turn + 1).any():
                break
    outer.faults.active = around

    def stacked(node: Node, values: list[Tensor]) -> Tensor:
        result = torch.zeros(
            extents.shape((loop.length, *node.shape)), dtype=torch.float32, device=extents.device
        )
        if values:
            result[:, : len(values)] = torch.stack(values, 1)
        if not loop.position["reverse"] or not longest:
            return result
        turn_at = (lengths[:, None] - 1 - extents.positions(loop.length)).clamp(min=0)
        return result.gather(1, along(turn_at, 0, node.rank + 1).expand(result.shape))

    return [*states.values(), *map(stacked, loop.outputs, outputs), turns.float()]
