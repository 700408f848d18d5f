"""The bytes that each token adds to a text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .library import Library

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

# A byte-level vocabulary writes visible Latin-1 bytes as themselves, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + k): byte for k, byte in enumerate(_INVISIBLE)}


class Speller:
    """Asks the tokenizer's own decoder, but for tokens that hold part of a character, which it garbles."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._fragments: dict[int, bytes | None] = {}
        words = (token for token in range(library.size()) if not self.is_silent(token))
        self.ordinary = next(([token] for token in words if library.decode([token]).isalnum()), [])

    def is_silent(self, token: int) -> bool:
        return token in self._library.special or self._library.piece(token) is None

    def fragment(self, token: int) -> bytes | None:
        """The bytes of a token that does not hold whole characters only."""
        if token not in self._fragments:
            self._fragments[token] = self._find_fragment(token)
        return self._fragments[token]

    def _find_fragment(self, token: int) -> bytes | None:
        piece = self._library.piece(token) or ""
        if REPLACEMENT not in self._library.decode([token]):
            return None
        if byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else None

    def after(self, before: list[int], token: int) -> bytes:
        """What the token adds to the text of `before`, which holds no fragments."""
        decode = self._library.decode
        return self.fragment(token) or decode([*before, token])[len(decode(before)) :].encode()

    def table(self, vocabulary: int) -> Spellings:
        decode, word = self._library.decode, self.ordinary
        head = len(decode(word))
        inner, opening = [b""] * vocabulary, [b""] * vocabulary
        for token in range(vocabulary):
            if self.is_silent(token):
                continue
            if fragment := self._find_fragment(token):
                inner[token] = opening[token] = fragment
            elif self._library.marks_word_ends:  # the space is written only once a token follows
                inner[token] = opening[token] = decode([token, *word]).removesuffix(decode(word)).encode()
            else:
                inner[token] = decode([*word, token])[head:].encode()
                opening[token] = decode([token]).encode()
        rows = inner + opening
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
        return Spellings(np.frombuffer(b"".join(rows), np.uint8), offsets)


class Spellings(NamedTuple):
    """Row `token` holds its bytes within a text, and row `vocabulary + token` those at a text's start."""

    data: np.ndarray  # uint8
    offsets: np.ndarray  # int64 [2 * vocabulary + 1]

    def of(self, token: int, opens_text: bool = False) -> bytes:
        row = token + len(self.offsets) // 2 * opens_text
        return self.data[self.offsets[row] : self.offsets[row + 1]].tobytes()

    def ends_in_stop(self, tokens: Sequence[int], stops: Sequence[bytes], begun: bool) -> bool:
        """Whether a stop string ends within the last token. `begun`: there was text before the first."""
        pieces = []
        for token in tokens:
            pieces.append(self.of(token, opens_text=not begun))
            begun = begun or bool(self.of(token))
        text = b"".join(pieces)
        last = len(text) - len(pieces[-1])
        return any(text.find(stop, max(last - len(stop) + 1, 0)) >= 0 for stop in stops)
