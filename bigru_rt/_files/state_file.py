"""A decoder's state as one file: its inputs, and each row's history and slots."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends.interface import SEEN, Column, Finish, History, Ragged, Slots
from .._plan.ops import require
from .._plan.serial import whole
from .._signature import Signature
from . import container

Tensors = dict[str, np.ndarray]
Fingerprint = Callable[[int], str]  # of the model's weights, for a version of the format


class SavedState(NamedTuple):
    columns: Sequence[Column]  # the inputs, and then any keys of noise
    histories: list[History]
    slots: list[Slots]  # a row that has none is fed its whole history again
    after_space: frozenset[int]  # the rows whose text ends in a space
    gives_torch: bool


def _joined(name: str, rows: Sequence[np.ndarray], dtype: str) -> Tensors:
    """Rows of any shapes as two tensors, so that the header does not grow with the batch."""
    flat = np.concatenate([np.empty(0, dtype), *map(np.ravel, rows)], dtype=dtype, casting="unsafe")
    return {name: flat, f"{name}.shapes": np.array([np.shape(row) for row in rows], np.int64)}


def _split(name: str, tensors: Tensors) -> list[np.ndarray]:
    shapes = tensors[f"{name}.shapes"]
    pieces = np.split(tensors[name], np.cumsum(shapes.prod(-1))[:-1]) if len(shapes) else []
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes.tolist(), strict=True)]


def _slot_name(group: int, index: int) -> str:
    return f"slot.{index}.{group}" if group else f"slot.{index}"


def save(
    path: str | os.PathLike[str], state: SavedState, signature: Signature, fingerprint: Fingerprint
) -> None:
    tensors = _joined("tokens", [history.tokens for history in state.histories], "int64")
    counts = [history.counts.view(np.int64).reshape(-1, 3) for history in state.histories]
    tensors |= _joined("counts", counts, "int64")
    for k, (spec, column) in enumerate(zip(signature.inputs, state.columns)):
        dtype = "float64" if spec.dtype == "float64" else "float32" if spec.is_float else "int64"
        tensors |= _joined(f"input.{k}", list(column), dtype)
    if keys := state.columns[len(signature.inputs) :]:
        tensors["noise"] = np.asarray(keys[0], np.float32)
    slots = {row: values for row, values in enumerate(state.slots) if values is not None}
    # Rows in different plans of a model differ in their slots, so each layout is a group of its own.
    groups: dict[tuple[int, ...], list[int]] = {}
    for row, values in slots.items():
        groups.setdefault(tuple(map(np.ndim, values)), []).append(row)
    for group, rows in enumerate(groups.values()):
        for k, slot in enumerate(zip(*(slots[row] for row in rows))):
            tensors |= _joined(_slot_name(group, k), slot, "float32")
    first, *others = [*groups.values()] or [[]]
    description = {
        "model": fingerprint(container.VERSION),
        "rows": [{k: v for k, v in h._asdict().items() if k not in tensors} for h in state.histories],
        "with_slots": first,
        "with_other_slots": others,
        "after_space": sorted(state.after_space),
        "torch": state.gives_torch,
    }
    container.save(path, "state", description, tensors)


def _history(row: dict[str, Any], tokens: Any, counts: Any) -> History:
    history = History(
        np.array([*map(whole, tokens)], np.int64),
        whole(row["unfed"]),
        np.array([tuple(map(whole, entry)) for entry in counts], SEEN),
        whole(row["position"]),
        whole(row["prompted_at"]),
        Finish(row["finish"]).value,
        bool(row["is_whole"]),
        bool(row["rule_needs_all"]),
    )
    is_consistent = history.unfed <= len(history.tokens) and history.prompted_at <= history.position < 2**62
    require(is_consistent and history.finish <= Finish.STOP, "a row's history contradicts itself")
    return history


def _histories(rows: list[Any], tensors: Tensors) -> list[History]:
    columns = zip(rows, _split("tokens", tensors), _split("counts", tensors), strict=True)
    return [_history(row, tokens.tolist(), counts.tolist()) for row, tokens, counts in columns]


def _histories_of_version1(rows: list[Any], tensors: Tensors, slots: list[Slots]) -> list[History]:
    """It has either every token that was fed, or the slots and the last tokens that were drawn."""
    fed = Ragged(tensors["fed"], tensors["fed.offsets"]) if "fed" in tensors else None
    require(fed is None or fed.rows == len(rows), "the tokens have another number of rows")
    histories = []
    for k, row in enumerate(rows):
        tokens = (row["tail"] or row["pending"]) if fed is None else fed.row(k).tolist() + row["pending"]
        counts = [(token, n, 0) for token, n in row["prompt"]] + [(token, 0, n) for token, n in row["output"]]
        renamed = {"unfed": len(row["pending"]), "prompted_at": row["fed_at"], "finish": row["ended"]}
        histories.append(
            _history(row | renamed | {"is_whole": slots[k] is None, "rule_needs_all": False}, tokens, counts)
        )
    return histories


def load(path: str | os.PathLike[str], signature: Signature, fingerprint: Fingerprint) -> SavedState:
    name = os.fspath(path)
    description, tensors, version = container.load(path, "state")
    if not isinstance(description, dict) or description.get("model") != fingerprint(version):
        raise ValueError(f"{name} is the state of another model, or of other weights")
    with container.malformed(name, "cannot be restored"):
        rows = description["rows"]
        slots: list[Slots] = [None] * len(rows)
        for group, members in enumerate(
            [description["with_slots"], *description.get("with_other_slots", ())]
        ):
            names = (_slot_name(group, k) for k in itertools.count())
            by_slot = [_split(slot, tensors) for slot in itertools.takewhile(tensors.__contains__, names)]
            for k, row in enumerate(members):
                slots[whole(row)] = [values[k] for values in by_slot]
        histories = (
            _histories_of_version1(rows, tensors, slots) if version == 1 else _histories(rows, tensors)
        )
        histories = [
            h._replace(unfed=len(h.tokens)) if saved is None else h for h, saved in zip(histories, slots)
        ]
        after_space = frozenset(
            row for row in map(whole, description.get("after_space", ())) if row < len(rows)
        )
        columns: list[Column] = [_split(f"input.{k}", tensors) for k in range(len(signature.inputs))]
        columns += [tensors["noise"]] if "noise" in tensors else []
        return SavedState(columns, histories, slots, after_space, bool(description["torch"]))
