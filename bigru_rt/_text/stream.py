"""Tokens to text, one at a time."""

from __future__ import annotations

import codecs
from typing import TYPE_CHECKING

from .context import Context

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

_LOOK_BACK = 4  # tokens: how one reads depends on those before it


class TextStream:
    """Gives what each token adds to the context's text. It holds back only part of a character."""

    def __init__(self, tokenizer: Tokenizer, context: Context | None = None) -> None:
        self._speller = tokenizer.speller
        self._before: list[int] = []
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokenizer.spoken(context)[-_LOOK_BACK:]:
            self.add(token)

    def add(self, token: int) -> str:
        speller = self._speller
        if speller.is_silent(token):
            return ""
        added = speller.after(self._before, token)
        self._before = speller.ordinary if speller.fragment(token) else [*self._before, token][-_LOOK_BACK:]
        return self._characters.decode(added)

    def flush(self) -> str:
        """U+FFFD if the last character is unfinished, and otherwise nothing."""
        return self._characters.decode(b"", final=True)
