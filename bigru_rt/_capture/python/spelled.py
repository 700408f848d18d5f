"""Words that a loop collects. A plan gives their keys, and they are looked up after it has run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..numbers import escaped, is_traced, plain

SPELLS = "Python makes text of its words"


def _of_word(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(str(self), name)(*others)


class Spelled:
    """`table[key]`. It is no `str`, whose letters C code reads without asking: other uses guard the key."""

    __len__, __iter__, __getitem__ = map(_of_word, ("__len__", "__iter__", "__getitem__"))
    __add__, __mod__, __contains__ = map(_of_word, ("__add__", "__mod__", "__contains__"))
    __hash__, __format__, __repr__ = map(_of_word, ("__hash__", "__format__", "__repr__"))

    def __init__(self, key: Any, table: Any) -> None:
        self.key, self.table = key, table
        table[int(plain(key))]  # for its error

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str  # for isinstance

    def __str__(self) -> str:
        return self.table[int(escaped(self.key))]

    def __getattr__(self, name: str) -> Any:
        return getattr(str(self), name)

    def __radd__(self, other: str) -> str:
        return other + str(self)

    def __eq__(self, other: object) -> bool:
        entries = self.table.items() if isinstance(self.table, dict) else enumerate(self.table)
        keys = [key for key, word in entries if word == other] if type(other) is str else []
        return self.key == keys[0] if len(keys) == 1 else str(self) == other


class Spelling(NamedTuple):
    """How a list of words follows from their keys."""

    table: Any
    before: list[str]
    after: list[str]

    def keys_of(self, words: Sequence[Any]) -> list[Any]:
        return [word.key for word in words[len(self.before) : len(words) - len(self.after)]]

    def words(self, keys: Sequence[int]) -> list[str]:
        return [*self.before, *map(self.table.__getitem__, keys), *self.after]


def spelling_of(words: list[Any]) -> Spelling | None:
    """For a list of looked-up words, perhaps with plain ones at its ends."""
    places = [k for k, word in enumerate(words) if type(word) is Spelled and is_traced(word.key)]
    if (
        not places
        or len(places) != places[-1] - places[0] + 1
        or len({id(words[k].table) for k in places}) > 1
    ):
        return None
    table, before, after = words[places[0]].table, words[: places[0]], words[places[-1] + 1 :]
    if not all(type(word) is str for word in (*before, *after)):
        return None
    return Spelling(dict(table) if isinstance(table, dict) else list(table), before, after)
