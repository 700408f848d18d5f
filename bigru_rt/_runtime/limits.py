"""How large a request may be."""

from __future__ import annotations

import numbers
from dataclasses import dataclass


@dataclass(slots=True)
class Limits:
    """Requests beyond these are refused before any memory is taken. Set a field to change it."""

    max_rows: int = 1_000_000
    max_length: int = 1_000_000
    max_new_tokens: int = 10_000_000
    max_beams: int = 1024

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"limits.{name} must be an integer, not {type(value).__name__}")
        if int(value) < 1:
            raise ValueError(f"limits.{name} must be 1 or more, not {value}")
        object.__setattr__(self, name, int(value))


def check_limit(limits: Limits, name: str, value: int, what: str) -> None:
    if value > getattr(limits, name):
        raise ValueError(
            f"{what} is {value}, above the limit of {getattr(limits, name)}; see `limits.{name}`"
        )
