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
from .streams.streamer import Streamer, device_for_streams

_NO_STATE: Any = object()


def _require_compilable(functions: dict[str, Any]) -> None:
    require_torch("compiling a model")
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {type(function).__name__}")


def _compiled(
    kind: str, functions: dict[str, Any], example: Any, signature: Signature, options: Options
) -> CompiledModel:
    _require_compilable(functions)
    from .source import ModelSource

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


def compile_stream(
    model: Callable[..., Any],
    *,
    example: Any,
    state: Any = _NO_STATE,
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    strict: bool = False,
) -> Streamer:
    """Compiles `y = model(x)` over a whole signal into a form that takes its frames as they arrive.

    `example` is a tuple of inputs [rows, time, ...]. With `state`, the model is `y, state = model(x, state)`,
    and that is its first state.
    """
    options = Options(device_for_streams(device), backend, threads, precision, strict)
    _require_compilable({"model": model})
    from .streams.source import StreamSource

    first_state = () if state is _NO_STATE else (state,)
    return Streamer(StreamSource.of_model(model, first_state, example).build(options))


def load(
    path: str | os.PathLike[str],
    *,
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    precision: str | None = None,
    strict: bool = False,
) -> Any:
    """The `Runtime`, `Forward` or `Streamer` that was saved, by default at the precision that it had.

    On the CPU this needs neither the model's code nor torch.
    """
    options = Options(device, backend, threads, "float32" if precision is None else precision, strict)
    saved = model_file.load(path)
    if precision is None:
        with container.malformed(os.fspath(path)):
            options = replace(options, precision=saved.precision)
    if saved.signature.is_stream:
        options = replace(options, device=device_for_streams(options.device))
    model = CompiledModel.from_saved(saved, options, os.fspath(path))
    if model.signature.is_stream:
        with container.malformed(os.fspath(path), "cannot be loaded"):
            return Streamer(model)
    return Runtime(model) if model.signature.vocabulary else Forward(model)
