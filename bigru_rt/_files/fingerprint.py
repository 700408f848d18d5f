"""A hash of a model's weights, by which a state file knows its model."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from .._plan.graph import Plan
from .._plan.streaming import FramePlan
from .container import raw


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(raw(array)).digest()


def _joined(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


def of_weights(weights: Sequence[np.ndarray], version: int) -> str:
    """Version 1 hashed the set of weights, and so missed weights that had changed places."""
    digests = [*map(_digest, weights)]
    return _joined(sorted(set(digests)) if version == 1 else digests)


def of_plan(plan: Plan, version: int) -> str:
    constants = [node for node in plan.nodes if node.op == "const"]
    if version == 1:
        return of_weights([node["value"] for node in constants], version)
    # Each use counts, since a file holds equal constants once.
    digests = {node: _digest(node["value"]) for node in constants}
    uses = [operand for node in plan.nodes for operand in node.inputs]
    uses += [*plan.outputs, *(root for step in plan.steps for root in step.roots)]
    return _joined(digests[node] for node in uses if node in digests)


def of_stream(weights: str, frames: FramePlan) -> str:
    """A stream's file also depends on how its slots are laid out."""
    return _joined([weights.encode(), repr((tuple(frames.timing), frames.slot_shapes)).encode()])
