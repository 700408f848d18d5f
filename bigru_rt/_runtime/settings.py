"""The settings that shape a token's scores: the numeric ones, biases, and the caller's own functions."""

from __future__ import annotations

import math
import secrets
import sys
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, TypedDict

import numpy as np

from .._backends import native
from .._backends.interface import BIAS, Processor, Ragged, Request
from .._checks import number
from .._exit import pause_if_exiting
from .._torch import require_torch
from .arrays import as_array, as_ids, is_tensor

_LARGEST = float(np.finfo(np.float32).max)
_per_thread = threading.local()


class Sampling(TypedDict, total=False):
    """Each may also be a list with one value a row. None means the default."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    logit_bias: Any
    seed: Any


class Decoding(Sampling, total=False):
    max_new_tokens: Any
    min_new_tokens: Any
    no_repeat_ngram_size: Any
    eos_id: int | Sequence[int] | None
    stop: Sequence[Sequence[int] | str] | str | None
    bad_words_ids: Sequence[Sequence[int]] | None
    prefix_allowed_tokens_fn: Callable[[int, Any], Sequence[int]] | None
    logits_processor: Callable[[Any, Any], Any] | Sequence[Callable[[Any, Any], Any]] | None
    logprobs: bool
    attention: bool


NUMERIC_SAMPLING = frozenset(Sampling.__annotations__) - {"logit_bias"}
NUMERIC = NUMERIC_SAMPLING | {"max_new_tokens", "min_new_tokens", "no_repeat_ngram_size"}


def refuse_unknown(given: Mapping[str, Any], known: frozenset[str], function: str) -> None:
    if not known.issuperset(given):
        raise TypeError(f"{function}() got an unexpected keyword argument {min(given.keys() - known)!r}")


def draw_seed() -> int:
    torch = sys.modules.get("torch")
    if torch is None:
        return secrets.randbits(63)
    pause_if_exiting()
    if not hasattr(_per_thread, "cell"):  # making a tensor takes longer than the draw
        with torch.inference_mode(False):
            _per_thread.cell = torch.empty((), dtype=torch.int64, device="cpu")
    return int(_per_thread.cell.random_().item())


def settings_parser(backend: str = "auto") -> Callable[..., tuple[np.ndarray, bool, int]]:
    """The backend's own check of the NUMERIC settings."""
    if backend != "torch" and not native.unavailable_reason():
        return native.settings_parser()
    from .._backends import pytorch

    return pytorch.parse_settings


def parse_settings(given: dict[str, Any], rows: int, always_samples: bool = False) -> tuple[Request, int]:
    """A request with these NUMERIC settings, and its largest budget of tokens."""
    records, streams_count_up, most_tokens = settings_parser()(given, rows, always_samples, draw_seed)
    return Request(records, streams_count_up), most_tokens


def set_bias(request: Request, logit_bias: Any, rows: int, vocabulary: int) -> None:
    if logit_bias is None:
        return
    is_listed = isinstance(logit_bias, (list, tuple))
    by_row = logit_bias if is_listed else [logit_bias]
    if all(each is None or isinstance(each, Mapping) for each in by_row):
        if is_listed and len(by_row) != rows:
            raise ValueError(f"logit_bias has {len(by_row)} values for {rows} rows")
        names = [f"logit_bias of row {row}" for row in range(rows)] if is_listed else ["logit_bias"]
        request.bias = Ragged.of(
            [_bias_entries(x or {}, name, vocabulary) for x, name in zip(by_row, names)], BIAS
        )
    elif is_listed or isinstance(logit_bias, np.ndarray) or is_tensor(logit_bias):
        request.dense_bias = _dense_bias(as_array(logit_bias, "logit_bias"), rows, vocabulary)
    else:
        kind = type(logit_bias).__name__
        raise TypeError(f"logit_bias must map token ids to numbers or be an array of them, not be a {kind}")


def _bias_entries(biases: Mapping[Any, Any], name: str, vocabulary: int) -> list[tuple[int, float]]:
    def is_token(token: int) -> bool:
        return 0 <= token < vocabulary

    def is_float32(bias: float) -> bool:
        return abs(bias) <= _LARGEST or abs(bias) == math.inf

    return [
        (
            number(f"a token id in {name}", token, True, is_token, f"within the vocabulary of {vocabulary}"),
            number(name, 0 if bias is None else bias, False, is_float32, "a float32, not NaN"),
        )
        for token, bias in biases.items()
    ]


def _dense_bias(array: np.ndarray, rows: int, vocabulary: int) -> np.ndarray:
    if array.shape not in ((vocabulary,), (1, vocabulary), (rows, vocabulary)):
        shapes = f"[{vocabulary}] or [{rows}, {vocabulary}]"
        raise ValueError(f"logit_bias as an array must have shape {shapes}, not {list(array.shape)}")
    if array.dtype.kind == "b":
        raise ValueError("logit_bias must hold numbers to add, not bool; use -inf to ban a token")
    try:
        with np.errstate(over="raise"):
            bias = np.array(array, np.float32, order="C", ndmin=2)
    except FloatingPointError:
        raise ValueError("logit_bias holds a number that is too large for float32") from None
    if math.isnan(bias.min(initial=0)):
        raise ValueError("logit_bias holds NaN")
    return bias


def processor_of(allowed_tokens: Any, processors: Any) -> Processor | None:
    """`prefix_allowed_tokens_fn` and `logits_processor` as one function. They see one row, as tensors."""
    if not isinstance(processors, (list, tuple)):
        processors = [] if processors is None else [processors]
    processors = list(processors)
    if allowed_tokens is not None and not callable(allowed_tokens):
        raise TypeError(f"prefix_allowed_tokens_fn must be callable, not {type(allowed_tokens).__name__}")
    if not all(map(callable, processors)):
        raise TypeError("logits_processor must be a function or a list of functions")
    if allowed_tokens is None and not processors:
        return None
    require_torch("a function that is given tensors")
    import torch

    def process(row: int, tokens: np.ndarray, scores: np.ndarray) -> np.ndarray:
        pause_if_exiting()
        ids, shape = torch.from_numpy(tokens), (1, len(scores))
        if allowed_tokens is not None:
            scores = _only(scores, allowed_tokens(row, ids), row)
        changed = torch.from_numpy(scores)[None]
        for processor in processors:
            changed = processor(ids[None], changed)
            if not is_tensor(changed) or changed.shape != shape:
                found = list(changed.shape) if is_tensor(changed) else type(changed).__name__
                raise ValueError(f"logits_processor must return a tensor of shape {list(shape)}, not {found}")
        return as_array(changed, "the result of logits_processor")[0]

    return process


def _only(scores: np.ndarray, allowed: Any, row: int) -> np.ndarray:
    name = f"the result of prefix_allowed_tokens_fn for row {row}"
    ids = as_ids(as_array(list(allowed) if isinstance(allowed, Set) else allowed, name), name, len(scores))
    if not ids.size:
        raise ValueError(f"{name} is empty, so no token can be chosen")
    kept = np.full_like(scores, -math.inf)
    kept[ids] = scores[ids]
    return kept
