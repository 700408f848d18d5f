"""Checks sampling settings and puts them in the form that backends read."""

from __future__ import annotations

import functools
import math
import numbers
import secrets
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from .._backends.interface import BIAS, SEEN, SETTINGS, Ragged
from .._exit import pause_if_exiting
from .arrays import is_tensor

_TINY, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
Rule = tuple[Any, type, Callable[[Any], bool], str]  # default, type, range, the range in words


class Sampling(TypedDict, total=False):
    """Each may also be a list with one value a row. None means the default."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    logit_bias: Any
    seed: Any


_COUNT = (numbers.Integral, lambda x: x >= 0, "0 or more")
_FINITE = (numbers.Real, lambda x: abs(x) <= _LARGEST, "finite")
_RULES: dict[str, Rule] = {
    "temperature": (None, numbers.Real, lambda x: 0 <= x <= _LARGEST, "finite and 0 or more"),
    "top_k": (0, *_COUNT),
    "top_p": (1.0, numbers.Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (0.0, numbers.Real, lambda x: 0 <= x <= 1, "between 0 and 1"),
    "repetition_penalty": (1.0, numbers.Real, lambda x: _TINY <= x <= _LARGEST, "finite and above 0"),
    "presence_penalty": (0.0, *_FINITE),
    "frequency_penalty": (0.0, *_FINITE),
    "max_new_tokens": (32, *_COUNT),
    "min_new_tokens": (0, *_COUNT),
}
_SEED = (None, numbers.Integral, lambda x: 0 <= x < 2**64, "between 0 and 2**64 - 1")
_REQUIRED = object()
SCALARS = {int, float, type(None)}
NUMERIC = frozenset(_RULES)
_own = threading.local()


def _checked(name: str, value: Any, rule: Rule, row: int | None = None) -> Any:
    default, kind, holds, allowed = rule
    if value is None and default is not _REQUIRED:
        return default
    value = plain_values(value)
    where = name if row is None else f"{name} of row {row}"
    if isinstance(value, bool) or not isinstance(value, kind):
        wanted = "an integer" if kind is numbers.Integral else "a number"
        raise TypeError(f"{where} must be {wanted}, not {type(value).__name__}")
    if not holds(value):
        raise ValueError(f"{where} must be {allowed}, not {value}")
    return value


def count(name: str, value: Any, least: int = 1) -> int:
    allowed = f"{least} or more, and below 2**63"
    return int(_checked(name, value, (_REQUIRED, numbers.Integral, lambda x: least <= x < 2**63, allowed)))


def finite(name: str, value: Any) -> float:
    return float(_checked(name, value, (1.0, *_FINITE)))


def plain_values(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) or is_tensor(value) else value


def _for_rows(name: str, value: Any, rule: Rule, rows: int) -> list[Any]:
    """One value for all rows, or one for each."""
    value = plain_values(value)
    if not isinstance(value, (list, tuple, range)):
        return [_checked(name, value, rule)]
    if len(value) != rows:
        raise ValueError(f"{name} has {len(value)} values for {rows} rows")
    return [_checked(name, item, rule, row) for row, item in enumerate(value)] or [rule[0]]


class Table:
    """Records of settings, and what can be told about them without looking again. Shared: never written."""

    def __init__(self, given: Mapping[str, Any], rows: int, always_samples: bool) -> None:
        columns = {name: _for_rows(name, given.get(name), rule, rows) for name, rule in _RULES.items()}
        self.records = records = np.zeros(max(map(len, columns.values())), SETTINGS)
        temperatures = np.array(columns.pop("temperature"), float)  # NaN where none was given
        for name, values in columns.items():
            records[name] = (
                [min(value, 2**62) for value in values] if _RULES[name][1] is _COUNT[0] else values
            )
        is_filtered = (records["top_k"] > 0) | (records["top_p"] < 1) | (records["min_p"] > 0)
        temperatures = np.where(np.isnan(temperatures), is_filtered | always_samples, temperatures)
        records["temperature"] = np.where(temperatures > 0, np.maximum(temperatures, _TINY), 0)
        self.samples = bool(records["temperature"].any())
        self.most_tokens = int(records["max_new_tokens"].max())
        self.penalises = bool(
            (records["repetition_penalty"] != 1).any()
            or records["presence_penalty"].any()
            or records["frequency_penalty"].any()
        )


@functools.lru_cache(256)
def _shared_table(
    items: tuple[tuple[str, Any], ...], _types: tuple[type, ...], always_samples: bool
) -> Table:
    return Table(dict(items), 1, always_samples)


def table(given: Mapping[str, Any], rows: int, always_samples: bool = False) -> Table:
    """`given` holds only the names in NUMERIC. Services repeat their settings, so plain ones are cached."""
    types = tuple(map(type, given.values()))
    if SCALARS.issuperset(types):
        return _shared_table(tuple(given.items()), types, always_samples)
    return Table(given, rows, always_samples)


def draw_seed() -> int:
    torch = sys.modules.get("torch")
    if torch is None:
        return secrets.randbits(63)
    pause_if_exiting()
    if not hasattr(_own, "cell"):  # making a tensor takes longer than the draw
        with torch.inference_mode(False):
            _own.cell = torch.empty((), dtype=torch.int64, device="cpu")
    return int(_own.cell.random_().item())


def is_plain_seed(seed: Any) -> bool:
    """Whether it is missing, or one valid number that needs no conversion."""
    return seed is None or (type(seed) is int and 0 <= seed < 2**64)


def seeded(settings: Table, seed: Any, rows: int) -> tuple[np.ndarray, bool]:
    """The records with their seeds, and whether rows take their own number as their stream."""
    if seed is None and not settings.samples:
        return settings.records, True
    if is_plain_seed(seed):
        records = np.frombuffer(bytearray(settings.records.tobytes()), SETTINGS)  # quicker than `copy`
        records["seed"] = draw_seed() if seed is None else seed
        return records, True
    seed = plain_values(seed)
    seeds = _for_rows("seed", seed, _SEED, rows)
    records = np.resize(settings.records, len(seeds)) if len(seeds) > 1 else settings.records.copy()
    if settings.samples:
        records["seed"] = np.array([draw_seed() if each is None else each for each in seeds], np.uint64)
    return records, not isinstance(seed, (list, tuple, range))


def biases(logit_bias: Any, rows: int, vocabulary: int) -> Ragged | None:
    if logit_bias is None:
        return None
    is_listed = isinstance(logit_bias, (list, tuple))
    if is_listed and len(logit_bias) != rows:
        raise ValueError(f"logit_bias has {len(logit_bias)} values for {rows} rows")
    token_rule = (
        _REQUIRED,
        numbers.Integral,
        lambda x: 0 <= x < vocabulary,
        f"within the vocabulary of {vocabulary}",
    )
    bias_rule = (0.0, numbers.Real, lambda x: abs(x) <= _LARGEST or abs(x) == math.inf, "a float32, not NaN")
    entries = []
    for row, each in enumerate(logit_bias) if is_listed else [(None, logit_bias)]:
        if not isinstance(each, (Mapping, type(None))):
            raise TypeError(f"logit_bias must map token ids to numbers, not be a {type(each).__name__}")
        entries.append(
            [
                (
                    _checked("a token id in logit_bias", token, token_rule, row),
                    _checked("logit_bias", bias, bias_rule, row),
                )
                for token, bias in (each or {}).items()
            ]
        )
    return Ragged.of(entries, BIAS)


def token_ids(name: str, value: Any, vocabulary: int | None = None) -> tuple[int, ...]:
    """None, one id or several."""
    value = plain_values(value)
    given: Sequence[Any] = (
        () if value is None else [*value] if isinstance(value, (list, tuple, set)) else [value]
    )
    ids = tuple(dict.fromkeys(count(name, token, least=0) for token in given))
    for token in ids:
        if token >= (vocabulary or 2**24):
            raise ValueError(
                f"{name} {token} is outside the vocabulary" + f" of {vocabulary}" * bool(vocabulary)
            )
    return ids


def seen_tokens(tokens: Ragged, field: str, vocabulary: int) -> Ragged:
    """A prompt or an output as the sampler's history, without the ids that the model never scores."""
    seen = np.zeros(len(tokens.data), SEEN)
    seen["token"], seen[field] = tokens.data, 1
    scored = tokens.data < vocabulary
    return Ragged(seen[scored], np.concatenate([[0], np.cumsum(scored)])[tokens.offsets].astype(np.int64))


def refuse_unknown(names: Any, function: str) -> None:
    if names:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(names)!r}")
