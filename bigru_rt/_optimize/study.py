"""One call on a private copy, which shows what the function does besides returning."""

from __future__ import annotations

import contextvars
import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._capture.host_calls import tensors_in
from .._capture.sandbox import Survey
from .._capture.self_state import Effects, effects_of
from .routes import Level, Refusal
from .structure import Structure, objects_in, unflatten

is_compiling = contextvars.ContextVar("is_compiling", default=False)


class BadCall(Exception):
    """The function fails on these arguments. It is left to raise its own error."""


class Study(NamedTuple):
    effects: Effects
    draws: bool  # PyTorch's random numbers


def _random_state() -> bytes:
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return b"".join(state.numpy().tobytes() for state in states)


def _copied(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return copy.deepcopy(leaf)
    return leaf.detach().requires_grad_(leaf.requires_grad).clone()


def on_copy(
    function: Callable[..., Any],
    structure: Structure,
    leaves: Sequence[Any],
    run: Callable[..., Any] = operator.call,
) -> Study:
    """`structure` and `leaves` are of `(args, kwargs, state)`."""
    draws = False

    def call(function: Callable[..., Any], objects: tuple[Any, ...]) -> Any:
        nonlocal draws
        args, kwargs, _ = unflatten(structure, map(_copied, leaves), iter(objects))
        random_state = _random_state()
        result = run(function, *args, **kwargs)
        draws = random_state != _random_state()
        return result

    try:
        return Study(effects_of((function, tuple(objects_in(structure))), call), draws)
    except MemoryError:
        raise
    except Exception as error:
        raise BadCall from error


def study(function: Callable[..., Any], structure: Structure, leaves: Sequence[Any]) -> Study:
    """Raises a Refusal where only the function itself will do."""
    reached = Survey([function, *objects_in(structure)]).tensors
    tensors = [x for x in (*reached, *leaves) if isinstance(x, Tensor)]
    if any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
        raise Refusal(Level.ITSELF, "autocast is on")
    if any(x.dtype == torch.float64 and x.dim() > 1 for x in reached):
        raise Refusal(Level.ITSELF, "it computes in float64, and a plan in float32; call float()")
    if any(x.layout != torch.strided or x.is_quantized or x.is_meta for x in tensors):
        raise Refusal(Level.PARTS, "it has a sparse, quantized or meta tensor")
    found = on_copy(function, structure, leaves)
    if layer := found.effects.training_layer:
        raise Refusal(Level.ITSELF, f"its {layer} is in training mode, which changes the result; call eval()")
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(found.effects.result)):
        raise Refusal(Level.ITSELF, "its result requires grad; call it under torch.no_grad()")
    if found.effects.keeps_gradients:
        raise Refusal(Level.ITSELF, "it computes or keeps gradients; call it under torch.no_grad()")
    return found
