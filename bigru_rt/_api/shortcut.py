"""The commonest request, token ids with settings that were seen before, in as little Python as possible.

A model's weights push the interpreter out of the caches, so each call in the general path costs about a
microsecond, and a small model's whole request takes a hundred.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._backends.native import NativeEngine
from .._exit import pause_if_exiting
from . import settings
from .arrays import CPU
from .inputs import Inputs
from .results import Generation

if TYPE_CHECKING:
    from .core import Core
    from .requests import Asked

_MOST_KEPT, _MOST_ROWS = 256, 4
_NAMES = settings.NUMERIC | {"eos_id"}  # a request made of these depends on nothing else


class _Known(NamedTuple):
    request: Any
    samples: bool
    most_tokens: int


class Shortcut:
    """Holds only what the general path has checked and accepted."""

    def __init__(self) -> None:
        self._symbols: dict[tuple[Any, ...], np.ndarray] = {}
        # By the settings' types too, because 1, 1.0 and True are equal but not all allowed.
        self._known: dict[tuple[Any, ...], _Known] = {}

    def learn(self, core: Core, inputs: Inputs, given: Any, asked: Asked) -> None:
        ids, types = inputs.columns[0], tuple(map(type, given.values()))
        engine = core.placement and core.placement.engine
        if (
            isinstance(engine, NativeEngine)
            and core.read.takes_ids
            and isinstance(ids, np.ndarray)
            and not inputs.misfit
            and 0 < len(ids) <= _MOST_ROWS
            and settings.SCALARS.issuperset(types)
            and _NAMES.issuperset(given)
        ):
            for kept in (self._symbols, self._known):
                if len(kept) >= _MOST_KEPT:
                    kept.clear()
            self._symbols[ids.shape, ids.dtype] = inputs.symbols
            self._known[*given.items(), *types] = _Known(
                engine.read_request(asked.request), asked.table.samples, asked.table.most_tokens
            )

    def generate(self, core: Core, value: Any, given: Any) -> Generation | None:
        """None if the general path must take the request, as it must to report any trouble.

        A seed that was drawn is left in `given`: another would favour the outputs that cause no trouble.
        """
        ids, device, limits, engine = value, None, core.limits, core.placement and core.placement.engine
        if type(engine) is not NativeEngine:
            return None
        try:
            request, samples, most_tokens = self._known[*given.items(), *map(type, given.values())]
            if type(value) is not np.ndarray:
                if type(value) is not sys.modules["torch"].Tensor:
                    return None
                pause_if_exiting()
                ids, device = value.numpy(), CPU
            symbols = self._symbols[ids.shape, ids.dtype]
        # Also from a setting that has no hash, or a tensor that is not plainly on the CPU.
        except (KeyError, TypeError, RuntimeError):
            return None
        if ids.size > limits.max_length or len(ids) > limits.max_rows or most_tokens > limits.max_new_tokens:
            return None
        seed = None
        if samples:
            given["seed"] = seed = settings.draw_seed()
        decoded = engine.repeat(request, symbols, ids, seed)  # it converts the ids itself
        return decoded and Generation(decoded, device, core.tokenizer)
