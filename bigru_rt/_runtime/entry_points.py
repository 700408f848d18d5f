"""The functions that give a compiled model."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .._checks import count, one_of, token_ids
from .._fallback import Options
from .._files import container, model_file
from .._signature import Signature
from .._torch import require_torch
from .forward import Forward
from .model import CompiledModel
from .runtime import Runtime


def _compiled(
    kind: str, functions: dict[str, Any], example: Any, signature: Signature, options: Options
) -> CompiledModel:
    require_torch("compiling a model")
    from .source import ModelSource

    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {type(function).__name__}")
    return ModelSource.of(kind, tuple(functions.values()), example, signature).build(options)


def _decoder(bos_id: int | None, eos_id: Any, pad_id: int, scores: str) -> Signature:
    one_of("scores", scores, ("logits", "probabilities"))
    bos_id = None if bos_id is None else count("bos_id", bos_id, least=0)
    pad_id = count("pad_id", pad_id, least=-(2**31))
    return Signature((), None, 0, bos_id, token_ids("eos_id", eos_id), pad_id, scores)


def compile(
    start: Callable[..., Any],
    step: Callable[[Any, Any], tuple[Any, Any]],
    *,
    example: Any,
    bos_id: int | None = None,
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    scores: str = "logits",
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    strict: bool = False,
) -> Runtime:
    """Compiles `start(*inputs) -> state` and `step(token, state) -> (scores, state)`.

    `example` is a tuple of inputs for `start`. The weights are copied, and the model is left as
    it was found.
    """
    signature, options = (
        _decoder(bos_id, eos_id, pad_id, scores),
        Options(device, backend, threads, precision, strict),
    )
    return Runtime(_compiled("steps", {"start": start, "step": step}, example, signature, options))


def accelerate(
    fn: Callable[..., Any],
    *,
    example: Any,
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    scores: str = "logits",
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    strict: bool = False,
) -> Runtime:
    """Compiles a model's own decoding loop, finding its start, its step and its first token."""
    signature, options = (
        _decoder(None, eos_id, pad_id, scores),
        Options(device, backend, threads, precision, strict),
    )
    return Runtime(_compiled("loop", {"fn": fn}, example, signature, options))


def compile_forward(
    fn: Callable[..., Any],
    *,
    example: Any,
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    strict: bool = False,
) -> Forward:
    """Compiles a model that does not decode, such as an embedder, a tagger or a classifier."""
    options = Options(device, backend, threads, precision, strict)
    return Forward(_compiled("forward", {"fn": fn}, example, Signature(()), options))


def load(
    path: str | os.PathLike[str],
    *,
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
    strict: bool = False,
) -> Any:
    """The `Runtime` or `Forward` that was saved, by default at the precision that it had.

    On the CPU this needs neither the model's code nor torch.
    """
    options = Options(device, backend, threads, "float32" if precision is None else precision, strict)
    saved = model_file.load(path)
    if precision is None:
        with container.malformed(os.fspath(path)):
            options = replace(options, precision=saved.precision)
    model = CompiledModel.from_saved(saved, options, os.fspath(path))
    return Runtime(model) if model.signature.vocabulary else Forward(model)
