"""The end of a text, which decides how the next token reads and how more text is cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_KEPT_TOKENS = 32


class Context(NamedTuple):
    """The last tokens that a row was given or has drawn, without its BOS and EOS."""

    tokens: tuple[int, ...] = ()
    ends_in_space: bool = False  # as it was typed, since many tokenizers drop that space

    def plus(self, tokens: Sequence[int] | np.ndarray, text: str = "") -> Context:
        """`text` is what the tokens were encoded from, if they were."""
        if not len(tokens) and not text:
            return self
        kept = (*self.tokens, *map(int, tokens[-_KEPT_TOKENS:]))[-_KEPT_TOKENS:]
        return Context(kept, text[-1:].isspace())


def texts_in(value: Any) -> Sequence[str] | None:
    """The rows of an argument that is a text or a list of texts."""
    texts = [value] if isinstance(value, str) else value
    is_text = isinstance(texts, (list, tuple)) and texts and all(isinstance(text, str) for text in texts)
    return texts if is_text else None


def contexts_after(contexts: Sequence[Context], rows: Sequence[Any], given: Any) -> list[Context]:
    """Each context followed by its row of tokens. `given` is the argument that the tokens came from."""
    texts = texts_in(given) or [""]
    return [context.plus(rows[k], texts[k % len(texts)]) for k, context in enumerate(contexts)]
