"""How far apart two results are."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._capture.arguments import to_array
from .._capture.precision import error_of, unmasked
from .._capture.verify import relative_error
from .structure import Structure, as_tensor, flatten, leaf_kinds, parts_of


def _outline(structure: Structure) -> list[Any]:
    """Other objects are alike if their classes are."""
    heads = (part[:3] if part[0] != "sequence" else (part[1], len(part)) for part in parts_of(structure))
    return [type(head[1].value) if head[0] == "object" else head for head in heads]


def _paired(got: Any, expected: Any) -> list[tuple[Tensor, Tensor]] | None:
    """The values of two results side by side, or None if their types or nests differ."""
    ours: list[Any] = []
    theirs: list[Any] = []
    structure = flatten(expected, theirs, whole=True)
    if _outline(flatten(got, ours, whole=True)) != _outline(structure):
        return None
    kinds = leaf_kinds(structure)
    return [(as_tensor(kind, a), as_tensor(kind, b)) for kind, a, b in zip(kinds, ours, theirs)]


def difference(got: Any, expected: Any) -> float:
    """The largest relative error. Another integer counts as 1, and another type or shape as infinite."""
    if (pairs := _paired(got, expected)) is None:
        return math.inf
    error = 0.0
    for a, b in pairs:
        if b.is_floating_point() or b.is_complex():
            error = max(error, relative_error(to_array(a), to_array(b)))
        elif not torch.equal(a, b):
            error = max(error, 1.0 if a.shape == b.shape else math.inf)
    return error


def rounding_error(got: Any, expected: Any) -> float:
    """For the worst value: its error's norm over its own, or the share of its integers that change."""
    if (pairs := _paired(got, expected)) is None:
        return 1.0
    errors = (
        error_of([unmasked(to_array(a), to_array(b))], b.is_floating_point()) if a.shape == b.shape else 1.0
        for a, b in pairs
    )
    return max(errors, default=0.0)
