"""Words that a decoder looks up by its token. A test on such a word is a test on the token."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._plan.graph import Node
from .. import bytecode
from ..numbers import TracedInt, is_token, is_traced
from ..trace import active
from .spelled import Spelled

_MOST_COMPARED = 16  # tokens that pass a test; with more, the token must stay what it is
_SHORTEST_ALPHABET = 4


class Word(str):
    token: TracedInt
    spell: Callable[[int], str]

    @staticmethod
    def of(token: TracedInt, spell: Callable[[int], str]) -> Word:
        word = Word(spell(token.value))
        word.token, word.spell = token, spell
        return word

    def derived(self, function: Callable[[str], Any]) -> Any:
        """`function(word)`: another word, or a value for which the token is guarded."""
        token, spell = self.token, self.spell
        result = function(spell(token.value))
        if not is_traced(token):
            return result
        if isinstance(result, str):
            return Word.of(token, lambda other: function(spell(other)))
        if not isinstance(result, bool):
            token.escaped()
            return result
        passing, failing = list[int](), list[int]()
        for other in range(token.trace.vocabulary):
            try:
                (passing if function(spell(other)) else failing).append(other)
            except (LookupError, ValueError):  # the model would fail on this token
                continue
        fewer = min(passing, failing, key=len)
        if len(fewer) <= _MOST_COMPARED:
            any(token == other for other in fewer)  # each comparison leaves its guard
        else:
            token.escaped()
        return result

    def __hash__(self) -> int:
        members = bytecode.searched(sys._getframe(1))
        if members is None:
            self.token.escaped()
        else:
            self.derived(lambda word: word in members)
        return str.__hash__(self)

    def __str__(self) -> str:
        return self

    def __bool__(self) -> bool:
        return self.derived(bool)


def _followed_method(name: str) -> Callable[..., Any]:
    def method(self: Word, *others: Any) -> Any:
        plain = [_spelled(other) for other in others]
        return self.derived(lambda word: getattr(word, name)(*plain))

    return method


def _spelled(value: Any) -> Any:
    if not isinstance(value, Word):
        return value
    return value.spell(value.token.escaped())


for _name in (*(n for n in vars(str) if n[0] != "_"), "__eq__", "__ne__", "__contains__", "__getitem__"):
    if _name not in ("format", "maketrans", "encode"):
        setattr(Word, _name, _followed_method(_name))


def looked_up(key: Any, look_up: Callable[[Any], Any], table: Any = None) -> Any:
    """`look_up(key)`: a Word if the key is a token, and Spelled if it is another number from a tensor."""
    if isinstance(key, Word):
        return key.derived(look_up)
    if isinstance(key, Tensor) and key.numel() == 1 and active.get(None) is not None:
        key = key.item()
    if is_traced(key) and is_token(key.source) and isinstance(look_up(key.value), str):
        return Word.of(key, look_up)
    is_from_tensor = is_traced(key) and key.trace.spells and isinstance(key.source, Node)
    if table is not None and (is_from_tensor or hasattr(key, "steering")):
        return Spelled(key, table)
    return look_up(key)


class _Alphabet(str):
    def __getitem__(self, key: Any) -> str:
        return looked_up(key, super().__getitem__)


class _WordList(list[str]):
    def __getitem__(self, key: Any) -> Any:
        return looked_up(key, super().__getitem__, self)


class _WordTuple(tuple[str, ...]):
    def __getitem__(self, key: Any) -> Any:
        return looked_up(key, super().__getitem__, self)


class _WordDict(dict[Any, str]):
    def __getitem__(self, key: Any) -> Any:
        return looked_up(key, super().__getitem__, self)

    def get(self, key: Any, default: Any = None) -> Any:
        return looked_up(key, lambda other: dict.get(self, other, default))


_TABLES: dict[type, type] = {str: _Alphabet, list: _WordList, tuple: _WordTuple, dict: _WordDict}


def as_table(value: Any) -> Any:
    """A form of a vocabulary that gives Words; None for anything else."""
    kind = _TABLES.get(type(value))
    if kind is None or len(value) < _SHORTEST_ALPHABET:
        return None
    is_text = all(type(item) is str for item in (value.values() if kind is _WordDict else value))
    return kind(value) if is_text else None
