"""What all the watchers of PyTorch's calls need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch


def name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def map_arguments(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        items = [map_arguments(item, change) for item in value]
        if isinstance(value, torch.Size) and all(isinstance(item, int) for item in items):
            return torch.Size(items)  # `x.new` takes it for a shape, and a tuple for contents
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_arguments(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(change(value.start), change(value.stop), change(value.step))
    return change(value)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A tensor as the plan holds it: float32, a complex number as a last axis of 2."""
    tensor = tensor.detach().cpu().to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float().numpy()


def fits_float32(tensor: torch.Tensor) -> bool:
    """False of integers that float32 would round."""
    return tensor.is_floating_point() or tensor.is_complex() or tensor.float().to(tensor.dtype).equal(tensor)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For our own work in the midst of a recording."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
