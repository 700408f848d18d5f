"""The sampler by itself."""

from __future__ import annotations

import functools
from typing import Any, Unpack

import numpy as np

from .._backends import native
from .._backends.interface import SEEN, Ragged, Request
from .._errors import warn
from .._fallback.faults import scores_error
from .arrays import as_array, device_of, id_rows, is_tensor, like, require_rows
from .settings import NUMERIC_SAMPLING, Sampling, parse_settings, refuse_unknown, set_bias

_default_threads = functools.cache(native.default_threads)  # it reads files, which takes longer than a draw


def draw(logits: Any, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """Each row's token, and how many its filters kept. `logits` is an array, or a CUDA tensor."""
    if not isinstance(logits, np.ndarray):
        from .._backends import cuda

        tokens, kept, faults = cuda.sample(logits, request)
    elif reason := native.unavailable_reason():
        import torch

        from .._backends import pytorch

        warn(f"{reason}; sampling in pure PyTorch")
        tokens, kept, faults = pytorch.sample(torch.from_numpy(logits.astype(np.float32)), request)
    else:
        tokens, kept, faults = native.sample(logits, request, _default_threads() if len(logits) > 1 else 1)
    if faults:
        raise scores_error(faults[0].row, faults[0].cause)
    return tokens, kept


def seen_tokens(tokens: Ragged, field: str, vocabulary: int) -> Ragged:
    """A prompt or an output as the sampler's counts, without the ids that the model never scores."""
    seen = np.zeros(len(tokens.data), SEEN)
    seen["token"], seen[field] = tokens.data, 1
    scored = tokens.data < vocabulary
    return Ragged(seen[scored], np.concatenate([[0], np.cumsum(scored)])[tokens.offsets].astype(np.int64))


def _read_logits(logits: Any) -> tuple[Any, Any]:
    """An array or a CUDA tensor, and the device for the result."""
    if type(logits) is np.ndarray:
        lines, device, are_floats = logits, None, logits.dtype.kind == "f"
    elif is_tensor(logits) and logits.is_cuda:
        lines, device, are_floats = logits.detach(), logits.device, logits.is_floating_point()
    else:
        lines, device = as_array(logits, "logits"), device_of([logits])
        are_floats = lines.dtype.kind == "f" or isinstance(logits, (list, tuple))
    if lines.ndim != 2 or not lines.shape[1]:
        raise ValueError(f"logits must have shape [rows, vocab], not {list(lines.shape)}")
    if not are_floats:
        raise ValueError(f"logits must be floats, not {lines.dtype}")
    return lines, device


def sample(logits: Any, *, history: Any = None, **sampling: Unpack[Sampling]) -> Any:
    """Draws one token for each row of `logits` [rows, vocab], at temperature 1 unless told otherwise.

    `history` is each row's output so far: it feeds the penalties, and its length picks the random number.
    """
    lines, device = _read_logits(logits)
    rows, vocabulary = lines.shape
    settings: Any = sampling
    logit_bias = settings.pop("logit_bias", None)
    refuse_unknown(settings, NUMERIC_SAMPLING, "sample")
    request, _ = parse_settings(settings, rows, always_samples=True)
    if logit_bias is not None:
        set_bias(request, logit_bias, rows, vocabulary)
    if history is not None:
        output = id_rows(history, "history", vocabulary)
        require_rows(output, rows, "history")
        request = request.select(np.arange(rows))
        request.settings["position"] = np.diff(output.offsets)
        request.seen = seen_tokens(output, "in_output", vocabulary)
    return like(draw(lines, request)[0] if rows else np.empty(0, np.int64), device)
