"""Settles how one kind of call is to run."""

from __future__ import annotations

import contextvars
import copy
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._capture.sandbox import ModelSandbox, Survey
from .._capture.sandbox.sandbox import depends_on_mode
from .._capture.self_state import Effects, Place, effects_of
from .._capture.settings import for_capture
from .._capture.trace import Unsupported
from .._nests import leaves as leaves_of
from .._runtime import Options
from .native_call import NativeCall
from .race import Race
from .structure import Structure, flatten, leaf_kinds, objects_in, unflatten
from .whole_call import WholeCall

is_compiling = contextvars.ContextVar("is_compiling", default=False)


class Level(enum.IntEnum):
    WHOLE = 1
    PARTS = 2
    ITSELF = 3


class Refusal(Exception):
    """The call cannot run as one plan."""

    def __init__(self, level: Level, reason: str) -> None:
        super().__init__(reason)
        self.level, self.reason = level, reason


class BadCall(Exception):
    """The function fails on these arguments. It is left to raise its own error."""


@dataclass(eq=False)
class Recording:
    native: NativeCall
    race: Race | None  # None where the clock may not choose
    hits: int = 0
    misses: int = 0


@dataclass(eq=False)
class Route:
    """For the calls that differ only in their values, sizes and strings."""

    level: Level = Level.WHOLE
    reason: str = ""
    recordings: dict[Structure, list[Recording]] = field(default_factory=dict)
    attempts: int = 0
    race: Race = field(default_factory=Race)  # between the parts and the function


def size_of(leaves: Sequence[Any]) -> int:
    return sum(x.numel() for x in leaves if isinstance(x, Tensor))


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves_of(value, "", objects=True) if isinstance(leaf, Tensor)]


def _require_inference(roots: Sequence[Any], leaves: Sequence[Any]) -> None:
    survey = Survey(roots)
    if training := [x for x in survey.modules if getattr(x, "training", False) and depends_on_mode(x)]:
        name = type(training[0]).__name__
        raise Refusal(Level.ITSELF, f"its {name} is in training mode, which changes the result; call eval()")
    tensors = [x for x in (*survey.tensors, *leaves) if isinstance(x, Tensor)]
    if any(x.dtype == torch.float64 and (x.dim() > 1 or x.requires_grad) for x in tensors):
        raise Refusal(Level.ITSELF, "it computes in float64, and a plan in float32; call float()")
    if any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
        raise Refusal(Level.ITSELF, "autocast is on")


def study(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Effects, bool]:
    """One call on a private copy: its effects, and whether it draws PyTorch's random numbers."""
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    roots = (function, tuple(objects_in(structure)))
    _require_inference(roots, leaves)
    copies = [
        x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else _copied(x)
        for x in leaves
    ]
    draws = False

    def call(function: Callable[..., Any], objects: tuple[Any, ...]) -> Any:
        nonlocal draws
        args, kwargs = given = unflatten(structure, iter(copies), iter(objects))
        random_state = _random_state()
        result = function(*args, **kwargs)
        draws = random_state != _random_state()
        after: list[Any] = []
        is_changed = (
            flatten(given, after)[2:] != flatten(unflatten(structure, iter(leaves), iter(objects)), [])[2:]
        )
        return result, is_changed or not all(map(_is_equal, leaves, after))

    try:
        effects = effects_of(roots, call)
    except MemoryError:
        raise
    except Exception as error:
        raise BadCall from error
    result, changes_arguments = effects.result
    if any(x.requires_grad for x in _tensors(result)) and torch.is_grad_enabled():
        raise Refusal(Level.ITSELF, "its result requires grad; call it under torch.no_grad()")
    return effects._replace(others=effects.others + ["it changes an argument"] * changes_arguments), draws


def _random_state() -> bytes:
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
    return b"".join(state.numpy().tobytes() for state in states)


def _copied(leaf: Any) -> Any:
    return leaf if isinstance(leaf, (int, float)) else copy.deepcopy(leaf)


def _is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a != a)).all())
    return bool(np.array_equal(a, b, equal_nan=True))


def record(
    function: Callable[..., Any],
    places: Sequence[Place],
    structure: Structure,
    leaves: Sequence[Any],
    options: Options,
    draws: bool,
) -> Recording:
    """A plan that follows the call's numbers if there is one, or else one that holds them fixed."""
    sandbox = ModelSandbox(function, tuple(places), tuple(objects_in(structure)), evaluating=False)  # type: ignore[arg-type]
    has_numbers = any(kind[0] == "number" for kind in leaf_kinds(structure))
    found: list[tuple[WholeCall, NativeCall]] = []
    failure = ""
    with for_capture(), torch.no_grad():
        for follows_numbers in (True, False)[: 1 + has_numbers]:
            try:
                whole = WholeCall(sandbox, structure, leaves, follows_numbers)
                found.append((whole, whole.compiled(options, draws)))
            except Unsupported as error:
                failure = str(error)
            if found and not found[-1][1].host_calls:
                break
        if not found:
            raise Refusal(Level.PARTS, failure)
        whole, native = min(found, key=lambda pair: len(pair[1].host_calls))
        if options.strict and native.host_calls:
            raise Refusal(Level.PARTS, f"{native.host_calls[0]} has no native kernel")
        if draws or options.strict:
            return Recording(native, None)
        return Recording(native, Race(size_of(leaves), whole.gain(native, leaves)))
