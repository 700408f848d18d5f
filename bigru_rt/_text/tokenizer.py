"""Text in and out, with a Hugging Face `tokenizers` tokenizer."""

from __future__ import annotations

import json
from typing import Any

_INCOMPLETE = "\ufffd"
_MOST_HELD = 32  # tokens; a character has at most four


def missing_tokenizer(what: str) -> ValueError:
    return ValueError(f"{what} needs a tokenizer: pass one to save(), and load() that file")


class Tokenizer:
    """Kept as JSON until text is used, so that token ids need no `tokenizers` package."""

    def __init__(self, text: str) -> None:
        self.json = text
        self._loaded: Any = None
        self._skipped: dict[int, bool] = {}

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

    @property
    def _inner(self) -> Any:
        if self._loaded is None:
            self._loaded = self._load()
        return self._loaded

    def _load(self) -> Any:
        try:
            import tokenizers
        except ImportError as error:
            raise ImportError("text needs the tokenizers package: pip install tokenizers") from error
        try:
            inner: Any = tokenizers.Tokenizer.from_str(self.json)
            return inner.compile() if hasattr(inner, "compile") else inner
        except Exception as error:
            raise ValueError(
                f"tokenizers {tokenizers.__version__} cannot read the model's tokenizer: {error}"
            ) from error

    def encode(self, text: str, special: bool) -> list[int]:
        """With `special`, what the tokenizer gives a model; without, the text's own tokens and no padding."""
        inner = self._inner
        try:
            encoding = inner.encode(text, add_special_tokens=special)
        except Exception as error:
            raise ValueError(f"the tokenizer cannot encode {json.dumps(text[:80])}: {error}") from error
        return [
            int(token) for token, is_text in zip(encoding.ids, encoding.attention_mask) if is_text or special
        ]

    def decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=True))

    def skips(self, token: int) -> bool:
        if token not in self._skipped:
            self._skipped[token] = self.decode([token]) != self._inner.decode(
                [token], skip_special_tokens=False
            )
        return self._skipped[token]


class TextStream:
    """Decodes a few tokens back each time, since a token's text depends on the one before."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode, self._skips = tokenizer.decode, tokenizer.skips
        self._ids: list[int] = []
        self._shown = 0  # how many of them have been given out

    def _unshown(self, end: int) -> str:
        return self._decode(self._ids[:end])[len(self._decode(self._ids[: self._shown])) :]

    def flush(self) -> str:
        return self._unshown(len(self._ids))

    def add(self, token: int) -> str:
        if self._skips(token):
            return ""
        self._ids.append(token)
        new, end = self.flush(), len(self._ids)
        if not new or new.endswith(_INCOMPLETE):
            if end - self._shown < _MOST_HELD or not self._parts_cleanly(end - 1):
                return ""
            new, end = self._unshown(end - 1), end - 1  # bytes that will never be a character
        del self._ids[: self._shown]
        self._shown = end - self._shown
        return new

    def _parts_cleanly(self, cut: int) -> bool:
        return self._decode(self._ids[:cut]) + self._decode(self._ids[cut:]) == self._decode(self._ids)
