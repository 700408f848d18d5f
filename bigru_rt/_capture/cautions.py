"""Ways in which a compiled model is not what the user's next call of the original would be."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .aliases import storage_of
from .probes import Row
from .sandbox import Survey
from .settings import same_random_state
from .user_model import UserModel


def _contents(survey: Survey) -> dict[tuple[int, str], Any]:
    def summary(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return id(leaf), leaf.is_inference() or leaf._version, storage_of(leaf)
        return repr(leaf) if isinstance(leaf, (int, float, str)) else id(leaf)

    return {place: (summary(leaf), leaf) for place, leaf in survey.leaves()}


def _kept_state(model: UserModel, row: Row, tokens: Sequence[int]) -> list[str]:
    """The attributes that a call writes, if the next call then gives another result."""
    copy = model.sandbox.fresh()
    survey = copy.survey()
    before = _contents(survey)
    with same_random_state():
        first = [x.copy() for x in model.run(row, tokens, copy)]
    after = _contents(survey)
    written = [place[1] for place in after if place not in before or before[place][0] != after[place][0]]
    if not written:
        return []
    with contextlib.suppress(Exception):  # a state of the wrong shape is a state too
        second = model.run(row, tokens, copy)
        if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True)):
            return []
    return [path.replace("_buffers['", "").replace("']", "") for path in written]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def cautions(model: UserModel, row: Row, tokens: Sequence[int]) -> Iterator[str]:
    if layers := model.sandbox.overruled:
        yield (
            f"the model runs in eval mode, although {_listed(layers)} was left in training mode. "
            "bigru_rt.optimize keeps each layer's mode"
        )
    if kept := _kept_state(model, row, tokens):
        yield (
            f"the model keeps state in {_listed(kept)} from one call to the next, but each compiled call "
            "begins from the state as it is now. Pass the state as an input, or use bigru_rt.optimize"
        )
