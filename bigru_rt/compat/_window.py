"""The next token's logits from a whole window of tokens: natively where possible, else from the model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._capture.aliases import to_array
from .._errors import StrictError
from ._cache import Form

_SHORTEST_EXAMPLE = 8


def example_ids(ids: Tensor, window: int) -> Tensor:
    """One row, long enough not to be mistaken for a single number."""
    length = min(max(ids.shape[1], _SHORTEST_EXAMPLE), window)
    return ids[:1, torch.arange(-length, 0, device=ids.device) % ids.shape[1]].clone()


def window_logits(
    form: Form,
    function: Callable[..., Tensor],
    inputs: Sequence[np.ndarray | Tensor],
    device: torch.device | str,
) -> np.ndarray:
    """float32 [rows, vocab]."""
    if form.core is not None:
        given, _ = form.core.reader.read(inputs, form.core.limits)
        try:
            if given.misfit is None:
                return np.asarray(form.core.engine.forward(given)[0], np.float32).reshape(len(given), -1)
            reason = "inputs of another shape than the first call's"
        except StrictError:
            reason = "inputs on which the model takes another path than the recorded one"
        form.tell(reason)
    with torch.no_grad():
        logits = function(*(torch.as_tensor(x, device=device).clone() for x in inputs))
    return np.array(to_array(logits).reshape(len(logits), -1), order="C")
