"""The commonest request, token ids with settings that were seen before, in as little Python as possible.

A model's weights push the interpreter out of the caches, so each call in the general path costs about a
microsecond, and a small model's whole request takes a hundred.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backends.interface import Batch, Request
from .._exit import pause_if_exiting
from . import settings
from .arrays import CPU
from .inputs import Inputs
from .results import Generation

if TYPE_CHECKING:
    from .core import Core
    from .requests import Asked

_MOST_KEPT, _MOST_ROWS = 256, 4
_SCALARS = frozenset((int, float))
_NAMES = settings.NUMERIC | {"eos_id"}  # all that `generate` below carries over


def settings_key(given: Any) -> tuple[Any, ...] | None:
    """With the types, because 1, 1.0 and True are equal but not all allowed."""
    types = tuple(map(type, given.values()))
    return (*given.items(), types) if _SCALARS.issuperset(types) and _NAMES.issuperset(given) else None


class Shortcut:
    """Holds only what the general path has checked and accepted."""

    def __init__(self) -> None:
        self._symbols: dict[tuple[Any, ...], np.ndarray] = {}
        self._asked: dict[tuple[Any, ...], Asked] = {}

    def learn(self, core: Core, inputs: Inputs, key: tuple[Any, ...], asked: Asked) -> None:
        ids = inputs.columns[0]
        if (
            core.read.takes_ids
            and isinstance(ids, np.ndarray)
            and not inputs.misfit
            and 0 < len(ids) <= _MOST_ROWS
        ):
            for known in (self._symbols, self._asked):
                if len(known) >= _MOST_KEPT:
                    known.clear()
            self._symbols[ids.shape, ids.dtype], self._asked[key] = inputs.symbols, asked

    def generate(self, core: Core, value: Any, key: tuple[Any, ...], given: Any) -> Generation | None:
        """None if the general path must take the request, as it must to report any trouble.

        A seed that was drawn is left in `given`: another would favour the outputs that cause no trouble.
        """
        ids, device, placement, limits = value, None, core.placement, core.limits
        if placement is None or not placement.is_native:
            return None
        try:
            asked = self._asked[key]
            if type(value) is not np.ndarray:
                if type(value) is not sys.modules["torch"].Tensor:
                    return None
                pause_if_exiting()
                ids, device = value.numpy(), CPU
            symbols = self._symbols[ids.shape, ids.dtype]
        except (
            KeyError,
            TypeError,
            RuntimeError,
        ):  # the last two from a tensor that is not plainly on the CPU
            return None
        request, table = asked.request, asked.table
        if (
            ids.size > limits.max_length
            or len(ids) > limits.max_rows
            or table.most_tokens > limits.max_new_tokens
        ):
            return None
        if table.samples:
            given["seed"] = settings.draw_seed()
            records = settings.seeded(table, given["seed"], len(ids))[0]
            request = Request(records, True, prefix=request.prefix, eos=request.eos, pad_id=request.pad_id)
        decoded = placement.engine.generate(Batch(symbols, [ids]), request)  # it converts the ids itself
        return None if decoded.faults else Generation(decoded, device, core.tokenizer)
