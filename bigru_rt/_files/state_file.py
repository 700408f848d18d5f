"""A decoder's state as one file: its inputs, and either its slots or the tokens that it was fed."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._api.arrays import as_array
from .._api.bank import Bank, Slots
from .._api.core import Core
from .._api.inputs import without_inputs
from .._api.progress import Progress, Tally
from .._backends.interface import Finish, Ragged
from .._plan.ops import require
from .._plan.serial import whole
from .._text import Context
from . import container, fingerprint
from .model_file import why_unsavable

Tensors = dict[str, np.ndarray]


def _model_identity(core: Core, version: int = container.VERSION) -> str:
    """The same for a compiled model and its file, on any device and at any precision."""
    if version not in core.identity:
        if core.plain is not None and not why_unsavable(core):
            core.identity[version] = fingerprint.of_plan(core.plain, version)
        else:
            assert core.replay is not None
            sandbox = core.replay.subject.sandbox
            held = sandbox.attribute_tensors if version == 1 else sandbox.weights
            weights = (weight for weight in held if not weight.is_complex())
            core.identity[version] = fingerprint.of_weights(
                [as_array(w, "a weight") for w in weights], version
            )
    return core.identity[version]


def _joined(name: str, rows: Sequence[np.ndarray], dtype: str) -> Tensors:
    """Rows of any shapes as two tensors, so that the header does not grow with the batch."""
    flat = np.concatenate([np.empty(0, dtype), *map(np.ravel, rows)], dtype=dtype, casting="unsafe")
    return {name: flat, f"{name}.shapes": np.array([np.shape(row) for row in rows], np.int64)}


def _split(name: str, tensors: Tensors) -> list[np.ndarray]:
    shapes = tensors[f"{name}.shapes"]
    pieces = np.split(tensors[name], np.cumsum(shapes.prod(-1))[:-1]) if len(shapes) else []
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes.tolist(), strict=True)]


def _row_to_json(row: Progress) -> dict[str, Any]:
    tallies = {name: sorted(getattr(row, name).counts().items()) for name in ("prompt", "output")}
    return row._asdict() | tallies


def _row_from_json(row: dict[str, Any]) -> Progress:
    prompt, output = (Tally({whole(token): whole(n) for token, n in row[k]}) for k in ("prompt", "output"))
    pending, tail = (tuple(map(whole, row[key])) for key in ("pending", "tail"))
    position, fed_at = whole(row["position"]), whole(row["fed_at"])
    tokens, ends_in_space = row.get("context", (tail or pending, False))  # version 1 has none
    context = Context(tuple(map(whole, tokens)), bool(ends_in_space))
    return Progress(pending, prompt, output, position, fed_at, tail, Finish(row["ended"]), context)


def save(path: str | os.PathLike[str], bank: Bank, progress: list[Progress], gives_torch: bool) -> None:
    core = bank.core
    tensors: Tensors = {}
    for k, (spec, column) in enumerate(zip(core.signature.inputs, bank.inputs.columns)):
        dtype = "float64" if spec.dtype == "float64" else "float32" if spec.is_float else "int64"
        tensors |= _joined(f"input.{k}", list(column), dtype)
    # Slots cannot be handed to the user's code, so where that may be needed the tokens are kept instead.
    may_replay = core.steps_may_fall_back or any(part.is_replayed for part in bank.parts)
    with_slots: list[int] = []
    if may_replay and bank.origin is None:
        tensors["fed"], tensors["fed.offsets"] = bank.history(np.arange(len(bank)))
    else:
        slots = {row: values for row, values in enumerate(bank.slots()) if values is not None}
        with_slots = list(slots)
        for k, slot in enumerate(zip(*slots.values())):
            tensors |= _joined(f"slot.{k}", slot, "float32")
    description = {
        "model": _model_identity(core),
        "rows": [*map(_row_to_json, progress)],
        "with_slots": with_slots,
        "torch": gives_torch,
    }
    container.save(path, "state", description, tensors)


def load(path: str | os.PathLike[str], core: Core) -> tuple[Bank, list[Progress], Any]:
    """The bank, each row's progress, and the device for results."""
    name = os.fspath(path)
    description, tensors, version = container.load(path, "state")
    if not isinstance(description, dict) or description.get("model") != _model_identity(core, version):
        raise ValueError(f"{name} is the state of another model, or of other weights")
    with container.malformed(name, "cannot be restored"):
        progress = [*map(_row_from_json, description["rows"])]
        columns = [_split(f"input.{k}", tensors) for k in range(len(core.signature.inputs))]
        inputs = core.inputs(columns) if columns else without_inputs(len(progress))
        require(len(inputs) == len(progress), "the inputs have another number of rows")
        origin: Slots | None = None
        if with_slots := description["with_slots"]:
            assert core.plan is not None
            origin = [None] * len(progress)
            slots = [_split(f"slot.{k}", tensors) for k in range(len(core.plan.slots))]
            for k, row in enumerate(with_slots):
                origin[whole(row)] = [column[k] for column in slots]
        bank = Bank.start(core, inputs, origin)
        if "fed" in tensors:
            fed = Ragged(tensors["fed"], tensors["fed.offsets"])
            require(len(fed.offsets) == len(progress) + 1, "the tokens have another number of rows")
            bank = bank.feed(Ragged.of([fed.row(k) for k in range(len(progress))]), "the saved tokens")
        torch = sys.modules.get("torch") if description["torch"] else None
        return bank, progress, torch and torch.device("cpu")
