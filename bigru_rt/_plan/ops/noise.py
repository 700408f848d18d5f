"""Random numbers, as a function of a key that comes with the row."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..definitions import operation
from ..graph import Node
from ..sizes import Dim, Shape
from .nodes import new_node, require

KEY_SHAPE = (4,)  # three pieces of a seed, and the number of draws so far
KEY_BITS = 21  # of each piece
_STEP = 0x9E3779B97F4A7C15 - 2**64
_SHIFTS = np.arange(4, dtype=np.uint64) * np.uint64(KEY_BITS)
_MASKS = np.array([2**KEY_BITS - 1] * 3 + [0], np.uint64)


def _mixed(x: Any) -> Any:
    """SplitMix64's output function, on int64 that wraps."""

    def folded(x: Any, shift: int) -> Any:
        return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))

    x = folded(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return folded(folded(x, 27) * (0x94D049BB133111EB - 2**64), 31)


def noise_keys(seeds: np.ndarray, streams: np.ndarray) -> np.ndarray:
    """float32 [rows, 4], from uint64 [rows] or [1]."""
    numbers = seeds + streams * np.uint64(_STEP + 2**64)
    return (numbers[:, None] >> _SHIFTS & _MASKS).astype(np.float32)


def noise_levels(key: Any, places: Any) -> Any:
    """Odd numbers below 2**24, from int64 arrays or tensors: the key [..., 4] and the places [..., n]."""
    seed = key[..., 0:1] + (key[..., 1:2] << KEY_BITS) + (key[..., 2:3] << 2 * KEY_BITS)
    stream = _mixed(_mixed(seed) + (key[..., 3:4] + 1) * _STEP)
    return (_mixed(stream + (places + 1) * _STEP) >> 40) & (2**24 - 1) | 1


@operation(
    lambda key, shape: noise_levels(key.astype(np.int64), np.arange(shape[-1])) / 2**24,
    core_axes=1,
    describe=lambda node: "random draw",
)
def _uniform(key: Node, shape: Shape) -> Node:
    require(key.shape[-1:] == KEY_SHAPE and shape, "uniform has no key")
    return new_node("uniform", (key,), (*key.shape[:-1], shape[-1]))


def uniform(key: Node, count: Dim) -> Node:
    """[..., count] numbers strictly between 0 and 1, from a key [..., 4]. Every backend gives the same."""
    return _uniform(key, (count,))
