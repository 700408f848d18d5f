"""The next token's logits from a whole window of tokens: natively where possible, else from the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._runtime import as_array
from ._cache import Form

_SHORTEST_EXAMPLE = 8


def example_ids(ids: Tensor, window: int) -> Tensor:
    """One row, long enough not to be mistaken for a single number."""
    length = min(max(ids.shape[1], _SHORTEST_EXAMPLE), window)
    return ids[:1, torch.arange(-length, 0, device=ids.device) % ids.shape[1]].clone()


def float_logits(logits: Tensor) -> np.ndarray:
    """A float32 copy, [rows, vocab]."""
    return np.array(as_array(logits, "the logits").reshape(len(logits), -1), np.float32, order="C")


@torch.no_grad()
def eager_logits(
    function: Callable[..., Tensor], inputs: Sequence[np.ndarray | Tensor], device: torch.device | str
) -> np.ndarray:
    return float_logits(function(*(torch.as_tensor(x, device=device).clone() for x in inputs)))


def window_logits(
    form: Form,
    function: Callable[..., Tensor],
    inputs: Sequence[np.ndarray | Tensor],
    device: torch.device | str,
) -> np.ndarray:
    """float32 [rows, vocab]."""
    logits = form.run(inputs, lambda model, batch: model.engine.forward(batch)[0])
    if logits is None:
        return eager_logits(function, inputs, device)
    return np.asarray(logits, np.float32).reshape(len(logits), -1)
