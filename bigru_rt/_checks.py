"""Checks of single arguments, with errors that name them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any


def plain_values(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def number(name: str, value: Any, is_integer: bool, holds: Callable[[Any], bool], allowed: str) -> Any:
    value = plain_values(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if is_integer else numbers.Real):
        wanted = "an integer" if is_integer else "a number"
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}")
    if not holds(value):
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return value


def count(name: str, value: Any, least: int = 1) -> int:
    return int(number(name, value, True, lambda x: least <= x < 2**63, f"{least} or more, and below 2**63"))


def finite(name: str, value: Any) -> float:
    return float(number(name, value, False, math.isfinite, "finite"))


def one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def token_ids(name: str, value: Any, vocabulary: int | None = None) -> tuple[int, ...]:
    """None, one id or several."""
    if value is None:
        return ()
    value = plain_values(value)
    given = value if isinstance(value, (list, tuple, set)) else [value]
    ids = tuple(dict.fromkeys(count(name, token, least=0) for token in given))
    for token in ids:
        if token >= (vocabulary or 2**24):
            size = f" of {vocabulary}" if vocabulary else ""
            raise ValueError(f"{name} {token} is outside the vocabulary{size}")
    return ids
