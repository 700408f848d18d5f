"""Checks the numeric settings as `csrc/session/settings.cpp` does, for where there is no extension."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._checks import number, plain_values
from ..interface import SETTINGS

_TINY, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_LISTS = (list, tuple, range)


class _Range(NamedTuple):
    is_integer: bool
    holds: Callable[[Any], bool]
    in_words: str


_COUNT = _Range(True, lambda x: x >= 0, "0 or more")
_FINITE = _Range(False, lambda x: abs(x) <= _LARGEST, "finite")
_SEED = _Range(True, lambda x: 0 <= x < 2**64, "between 0 and 2**64 - 1")
_SPECS: dict[str, tuple[float, _Range]] = {
    "max_new_tokens": (32, _COUNT),
    "min_new_tokens": (0, _COUNT),
    "top_k": (0, _COUNT),
    "no_repeat_ngram_size": (0, _COUNT),
    "temperature": (np.nan, _Range(False, lambda x: 0 <= x <= _LARGEST, "finite and 0 or more")),
    "top_p": (1, _Range(False, lambda x: 0 < x <= 1, "above 0 and at most 1")),
    "min_p": (0, _Range(False, lambda x: 0 <= x <= 1, "between 0 and 1")),
    "repetition_penalty": (1, _Range(False, lambda x: _TINY <= x <= _LARGEST, "finite and above 0")),
    "presence_penalty": (0, _FINITE),
    "frequency_penalty": (0, _FINITE),
}


def _column(name: str, value: Any, default: Any, allowed: _Range, rows: int) -> list[Any]:
    """One value for all rows, or one for each."""
    value = plain_values(value)
    if not isinstance(value, _LISTS):
        return [default if value is None else number(name, value, *allowed)]
    if len(value) != rows:
        raise ValueError(f"{name} has {len(value)} values for {rows} rows")
    checked = (
        default if x is None else number(f"{name} of row {k}", x, *allowed) for k, x in enumerate(value)
    )
    return [*checked] or [default]


def parse_settings(
    given: dict[str, Any], rows: int, always_samples: bool, draw_seed: Callable[[], int]
) -> tuple[np.ndarray, bool, int]:
    """The SETTINGS records, whether rows take their own number as their stream, and the largest budget.

    A seed that is missing is drawn, but only if some row samples.
    """
    if unknown := given.keys() - {*_SPECS, "seed"}:
        raise TypeError(f"there is no setting {min(unknown)!r}")
    columns = {name: _column(name, given.get(name), *spec, rows) for name, spec in _SPECS.items()}
    seeds = _column("seed", given.get("seed"), None, _SEED, rows)
    records = np.zeros(max(map(len, [seeds, *columns.values()])), SETTINGS)
    temperatures = np.array(columns.pop("temperature"), float)
    for name, values in columns.items():
        records[name] = [min(value, 2**62) for value in values] if _SPECS[name][1] is _COUNT else values
    is_filtered = (records["top_k"] > 0) | (records["top_p"] < 1) | (records["min_p"] > 0)
    temperatures = np.where(np.isnan(temperatures), is_filtered | always_samples, temperatures)
    records["temperature"] = np.where(temperatures > 0, np.maximum(temperatures, _TINY), 0)
    if records["temperature"].any():
        seeds = [draw_seed() if seed is None else seed for seed in seeds]
    records["seed"] = np.array([seed or 0 for seed in seeds], np.uint64)
    is_one_seed = not isinstance(plain_values(given.get("seed")), _LISTS)
    return records, is_one_seed, int(records["max_new_tokens"].max())
