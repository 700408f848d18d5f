"""A model's tokenizer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import continuation
from .context import Context
from .library import Library
from .spellings import REPLACEMENT, Speller, Spellings
from .stream import TextStream

T = TypeVar("T")
_PART = 2**14  # characters that are cheap to tokenise: it takes hundreds of bytes for each
_MOST_CHARACTERS = 2**24
_MOST_CHARACTERS_A_TOKEN = 16
_TOKENS_A_CUT = 16  # how many more tokens a text may have for being cut in two


def missing_tokenizer(what: str) -> ValueError:
    return ValueError(f"{what} needs a tokenizer: pass one to save(), and load() that file")


class Tokenizer:
    """Kept as JSON until text is used, so that token ids need no `tokenizers` package."""

    def __init__(self, text: str) -> None:
        self.json = text
        self._made: dict[Any, Any] = {}

    @staticmethod
    def of(tokenizer: Any) -> Tokenizer | None:
        if tokenizer is None:
            return None
        inner = getattr(tokenizer, "backend_tokenizer", tokenizer)  # as in transformers
        if not hasattr(inner, "to_str"):
            raise TypeError(f"a tokenizer must be a tokenizers.Tokenizer, not {type(tokenizer).__name__}")
        return Tokenizer(inner.to_str())

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.json,)

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        # Not `cached_property`: on Python 3.11 it holds a lock, which a forked child could inherit for ever.
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @property
    def _library(self) -> Library:
        return self._once("library", lambda: Library(self.json))

    @property
    def speller(self) -> Speller:
        return self._once("speller", lambda: Speller(self._library))

    @property
    def size(self) -> int:
        return self._library.size()

    @property
    def unknown_id(self) -> int | None:
        return self._library.unknown_id

    def _refuse_oversized(self, text: str, max_length: int, name: str, is_cut: bool = False) -> None:
        """Counts a long text's tokens part by part, in little memory."""
        if len(text) <= _PART:
            return
        parts = (text[begin : begin + _PART] for begin in range(0, len(text), _PART))
        counts = itertools.accumulate(self._count(part) - _TOKENS_A_CUT for part in parts)
        is_huge = len(text) > max(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * max_length)
        if is_huge or (not is_cut and any(count > max_length for count in counts)):
            raise ValueError(
                f"{name} has {len(text)} characters, too many for the limit of {max_length} tokens; "
                "see `limits.max_length`"
            )

    def _count(self, text: str) -> int:
        try:
            return len(self._library.encode(text))
        except ValueError:  # a word that was cut may be unknown; a real fault shows in the whole
            return len(text.split())

    def encode_input(self, text: str, max_length: int, name: str) -> list[int]:
        """What the tokenizer gives a model: with its special tokens, truncation and padding."""
        self._refuse_oversized(text, max_length, name, is_cut=self._library.truncates)
        return self._library.encode(text, as_input=True)

    def encode_after(self, context: Context | None, text: str, max_length: int, name: str) -> list[int]:
        """All of the text and nothing more, as it is cut where it follows the context."""
        self._refuse_oversized(text, max_length, name)
        return continuation.encode_after(self._library, context or Context(), text, self._by_spelling)

    def encode_rows(
        self, contexts: Sequence[Context], texts: Sequence[str], max_length: int, name: str
    ) -> list[list[int]]:
        """One text, or one context, stands for all rows. Without contexts each text begins anew."""
        contexts = contexts or [Context()]
        rows = max(len(contexts), len(texts))
        if not {len(contexts), len(texts)} <= {1, rows}:
            raise ValueError(f"{name} has {len(texts)} rows, but the batch has {len(contexts)}")
        encode = functools.cache(lambda context, text: self.encode_after(context, text, max_length, name))
        return [encode(contexts[k % len(contexts)], texts[k % len(texts)]) for k in range(rows)]

    def _by_spelling(self) -> dict[bytes, int]:
        def make() -> dict[bytes, int]:
            size = self._library.size()
            spellings = self.spellings(size)
            # Byte tokens first, so that an ordinary token with the same spelling replaces them.
            ranked = sorted(range(size), key=lambda t: not (self._library.piece(t) or "").startswith("<0x"))
            return {spellings.of(token): token for token in ranked}

        return self._once("by spelling", make)

    def spoken(self, context: Context | None) -> list[int]:
        """The context's tokens that have any text."""
        return [token for token in context.tokens if not self.speller.is_silent(token)] if context else []

    def has_begun(self, context: Context | None) -> bool:
        return bool(self.spoken(context))

    def decode(self, tokens: list[int], context: Context | None = None, final: bool = True) -> str:
        """What the tokens add to the context's text. Unless `final`, an unfinished character is left out."""
        if not tokens:
            return ""
        before = self.spoken(context)
        whole = self._library.decode(before + tokens)
        lead = self._library.decode(before) if before else ""
        if REPLACEMENT not in whole and whole.startswith(lead):
            return whole[len(lead) :]
        stream = TextStream(self, context)
        return "".join(map(stream.add, tokens)) + (stream.flush() if final else "")

    def spellings(self, vocabulary: int) -> Spellings:
        return self._once(("spellings", vocabulary), lambda: self.speller.table(vocabulary))

    def stops(self, strings: Sequence[str]) -> tuple[list[bytes], list[list[int]]]:
        """Stop strings as bytes to find in the text; those that name a special token, as its tokens."""
        if not all(strings):
            raise ValueError("a stop string must not be empty")
        special = self._library.special.values()
        named = [string for string in strings if any(name in string for name in special)]
        try:
            encoded = [string.encode() for string in strings]
        except UnicodeEncodeError as error:
            raise ValueError(f"a stop string is not valid Unicode: {error}") from None
        return encoded, [self._without_dummy_prefix(string) for string in named]

    def _without_dummy_prefix(self, text: str) -> list[int]:
        word = Context(tuple(self.speller.ordinary))
        return continuation.encode_after(self._library, word, text, self._by_spelling)
