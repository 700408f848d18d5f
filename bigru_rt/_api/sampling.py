"""The sampler by itself."""

from __future__ import annotations

import functools
from typing import Any, Unpack

import numpy as np

from .._backends import native
from .._backends.interface import Fault, Request
from . import settings
from .arrays import as_array, device_of, id_rows, is_tensor, like, require_rows
from .core import scores_error
from .warning import warn

_SETTINGS = settings.NUMERIC - {"max_new_tokens", "min_new_tokens"}
_FLOAT32 = np.dtype(np.float32)
_default_threads = functools.cache(native.default_threads)  # it reads files, which takes longer than a draw


def draw(logits: Any, request: Request) -> tuple[np.ndarray, np.ndarray]:
    """Each row's token, and how many its filters kept. `logits` is a float32 array, or a CUDA tensor."""
    faults: list[Fault]
    if not isinstance(logits, np.ndarray):
        from .._backends import cuda

        tokens, kept, faults = cuda.sample(logits, request)
    elif reason := native.unavailable_reason():
        import torch

        from .._backends import pytorch

        warn(f"{reason}; sampling in pure PyTorch")
        tokens, kept, faults = pytorch.sample(torch.from_numpy(logits.copy()), request)
    else:
        tokens, kept, faults = native.sample(logits, request, _default_threads() if len(logits) > 1 else 1)
    if faults:
        raise scores_error(f"row {faults[0].row}", faults[0].cause)
    return tokens, kept


@functools.lru_cache(256, typed=True)
def _plain_request(**sampling: Any) -> Request:
    settings.refuse_unknown(sampling.keys() - _SETTINGS, "sample")
    return Request(settings.table(sampling, 1, always_samples=True).records, True)


def _sample_plainly(lines: np.ndarray, seed: Any, sampling: Any) -> np.ndarray | None:
    """For one row of float32 and settings that are numbers. The general path takes longer than a draw."""
    if not settings.SCALARS.issuperset(map(type, sampling.values())) or native.unavailable_reason():
        return None
    if "logit_bias" in sampling or not settings.is_plain_seed(seed):
        return None
    request = _plain_request(**sampling)
    if seed is None and sampling.get("temperature") != 0:
        seed = settings.draw_seed()
    tokens, _, faults = native.sample(lines, request, 1, seed)
    if faults:
        raise scores_error("row 0", faults[0].cause)
    return tokens


def sample(logits: Any, *, history: Any = None, **sampling: Unpack[settings.Sampling]) -> Any:
    """Draws one token for each row of `logits` [rows, vocab], at temperature 1 unless told otherwise.

    `history` is each row's output so far: it feeds the penalties, and its length picks the random number.
    """
    lines: Any = logits
    on_gpu = type(logits) is not np.ndarray and is_tensor(logits) and logits.is_cuda
    if type(logits) is not np.ndarray or logits.dtype is not _FLOAT32:
        lines = logits.detach() if on_gpu else as_array(logits, "logits")
    if lines.ndim != 2 or not lines.shape[1]:
        raise ValueError(f"logits must have shape [rows, vocab], not {list(lines.shape)}")
    if not (
        lines.is_floating_point() if on_gpu else lines.dtype.kind == "f" or isinstance(logits, (list, tuple))
    ):
        raise ValueError(f"logits must be floats, not {lines.dtype}")
    rows, vocabulary = lines.shape
    seed = sampling.pop("seed", None)
    if rows == 1 and history is None and lines.dtype is _FLOAT32:
        tokens = _sample_plainly(lines, seed, sampling)
        if tokens is not None:
            return tokens if lines is logits else like(tokens, device_of([logits]))
    bias = settings.biases(sampling.pop("logit_bias", None), rows, vocabulary)
    settings.refuse_unknown(sampling.keys() - _SETTINGS, "sample")
    table = settings.table(sampling, rows, always_samples=True)
    request = Request(*settings.seeded(table, seed, rows), bias=bias)
    if history is not None:
        said = id_rows(history, "history", vocabulary)
        require_rows(said, rows, "history")
        request.settings = np.resize(request.settings, rows)
        request.settings["position"] = np.diff(said.offsets)
        request.seen = settings.seen_tokens(said, "in_output", vocabulary) if table.penalises else None
    if not rows:
        return like(np.empty(0, np.int64), device_of([logits]))
    return like(
        draw(lines if on_gpu else np.ascontiguousarray(lines, np.float32), request)[0], device_of([logits])
    )
