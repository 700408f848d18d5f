"""The batches that between them meet every graph that a batch, or any smaller one, can need."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from ..._plan.graph import Plan
from ..._plan.ops import concrete
from ..interface import Batch
from ..pytorch.engine import flattened, padded_input
from ..pytorch.extents import Extents
from ..pytorch.tensors import corner
from .buckets import SHORTEST, bucket


def _one_in_each_bucket(most: int, shortest: int = 1) -> list[int]:
    """Largest first, so that the small graphs are the ones to stay if not all fit."""
    sizes = [1]
    while sizes[-1] < most:
        sizes.append(min(bucket(max(sizes[-1] + 1, shortest)), most))
    return sizes[::-1]


def batches_up_to(plan: Plan, batch: Batch) -> Iterator[Batch]:
    """Copies of the beginning of its longest row."""
    row, extents = int(batch.symbols.sum(1).argmax()), Extents(batch.symbols, torch.device("cpu"))
    whole = [
        padded_input(column, node, extents, extents.shape(node.shape))[row, ...]
        for node, column in zip(plan.inputs, flattened(batch).columns)
    ]
    for length in _one_in_each_bucket(int(batch.symbols[row].max(initial=1)), SHORTEST):
        symbols = np.minimum(batch.symbols[row], length)
        inputs = [x[corner(concrete(node.shape, symbols.tolist()))] for node, x in zip(plan.inputs, whole)]
        for rows in _one_in_each_bucket(len(batch)):
            yield Batch(np.tile(symbols, (rows, 1)), [np.stack([x] * rows) for x in inputs])
