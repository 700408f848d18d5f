"""A live stream's state as one file."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from .._plan.ops import require
from .._plan.streaming import FramePlan
from . import container


class SavedStream(NamedTuple):
    fed: int
    floats: np.ndarray  # the slots end to end, and then room for the frames that wait for a step
    gives_torch: bool


def save(path: str | os.PathLike[str], stream: SavedStream, fingerprint: str) -> None:
    description = {"model": fingerprint, "fed": stream.fed, "torch": stream.gives_torch}
    container.save(path, "stream", description, {"state": stream.floats})


def load(path: str | os.PathLike[str], fingerprint: str, plan: FramePlan) -> SavedStream:
    name = os.fspath(path)
    description, tensors, _ = container.load(path, "stream")
    if not isinstance(description, dict) or description.get("model") != fingerprint:
        raise ValueError(f"{name} is a stream of another model, or of other weights")
    with container.malformed(name, "cannot be restored"):
        fed, floats = description["fed"], tensors["state"]
        require(type(fed) is int and 0 <= fed * max(plan.timing.rate, 1) < 2**61, "it has an impossible age")
        require(floats.dtype == np.float32 and floats.shape == (plan.saved_floats,), "it has another size")
        return SavedStream(fed, floats, bool(description.get("torch")))
