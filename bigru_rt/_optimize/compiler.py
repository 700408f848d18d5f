"""Settles how a kind of call is to run: by one plan, by its parts, or as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._capture.sandbox import Survey, inference
from .._capture.self_state import Place
from .._capture.settings import for_capture
from .._capture.trace import Unsupported
from .._capture.verify import TOLERANCE
from .._runtime import Options
from .call_model import CallModel
from .comparing import difference
from .parts import Parts
from .recording import cause_of, record
from .routes import Level, Recording, Refusal
from .structure import Structure, as_tensor, has_text, leaf_kinds, objects_in, parts_of
from .study import BadCall, Study, on_copy


def require_tensors(function: Callable[..., Any], structure: Structure, leaves: Sequence[Any]) -> None:
    """A helper that reaches no tensor has nothing to gain."""
    is_given_some = any(isinstance(leaf, Tensor) for leaf in leaves)
    if not (is_given_some or Survey([function, *objects_in(structure)]).tensors):
        raise Refusal(Level.ITSELF, "it uses no tensor")


def _takes_only_python(structure: Structure) -> bool:
    """A plan for such a call would only remember one result."""
    has_data = any(
        kind[0] in ("tensor", "array", "numbers")
        for kind in leaf_kinds(structure[2]) + leaf_kinds(structure[3])
    )
    return not has_data and (has_text(structure[2]) or has_text(structure[3]))


def plans_for(
    function: Callable[..., Any],
    places: Sequence[Place],
    structure: Structure,
    leaves: Sequence[Any],
    options: Options,
    found: Study,
    is_loop: bool,
) -> list[Recording]:
    """Raises a Refusal if there are none."""
    if any(part[1] is PackedSequence for part in parts_of(structure)):
        raise Refusal(Level.PARTS, "it takes a PackedSequence; optimize the function that packs it")
    if _takes_only_python(structure):
        raise Refusal(Level.PARTS, "Python makes its tensors from text")
    try:
        with for_capture(), inference():
            model = CallModel(function, places, structure, found.draws)
            leaves = [x.detach().clone() if isinstance(x, Tensor) else x for x in leaves]
            if is_loop and model.returns_views(tuple(map(as_tensor, model.kinds, leaves))):
                raise Unsupported("it leaves variables that are views of each other")
            return record(model, leaves, options)
    except MemoryError:
        raise
    except Exception as error:
        raise Refusal(Level.PARTS, cause_of(error)) from None


def parts_agree(
    function: Callable[..., Any], structure: Structure, leaves: Sequence[Any], found: Study
) -> bool:
    """Whether the function gives its own result with its loops moved out, and proxies for its objects."""
    parts = Parts(lambda part, parts: functools.partial(parts.run, part))
    try:
        again = on_copy(function, structure, leaves, parts.run).effects
    except BadCall:
        return False
    return difference(again.result, found.effects.result) <= TOLERANCE
