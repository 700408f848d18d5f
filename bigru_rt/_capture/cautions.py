"""Ways in which a compiled model is not what the user's next call of the original would be."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from .probes import Row
from .self_state import written_names
from .settings import same_random_state
from .user_model import UserModel


def _kept_state(model: UserModel, row: Row, tokens: Sequence[int]) -> list[str]:
    """The attributes that a call writes, if the next call then gives another result."""
    copy = model.sandbox.fresh()
    with written_names(copy.survey()) as written, same_random_state():
        first = [x.copy() for x in model.run(row, tokens, copy)]
    if not written:
        return []
    with contextlib.suppress(Exception):  # a state of the wrong shape is a state too
        second = model.run(row, tokens, copy)
        if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(first, second, strict=True)):
            return []
    return written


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
