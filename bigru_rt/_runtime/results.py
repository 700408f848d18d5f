"""What `generate` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends.interface import Decoded, Finish
from .._text import Context, Tokenizer, missing_tokenizer
from .arrays import like

_REASONS = {Finish.EOS: "eos", Finish.STOP: "stop"}


class Generation:
    """New tokens for each row. With several results a source, each source's come one after another."""

    # Not `cached_property`: on Python 3.11 it holds a lock, which a forked child could inherit for ever.
    _tokens: Any = None
    _reasons: list[str] | None = None
    _text: list[str] | None = None
    _contexts: Sequence[Context] = ()
    _goes_on = False

    def __init__(
        self, decoded: Decoded, device: Any, tokenizer: Tokenizer | None, scores: np.ndarray | None = None
    ) -> None:
        self._decoded, self._device, self._tokenizer, self._scores = decoded, device, tokenizer, scores

    def _after(self, contexts: Sequence[Context], goes_on: bool = False) -> Generation:
        """Sets what the text follows, for all rows or for each source. `goes_on`: more may be generated."""
        self._contexts, self._goes_on = contexts, goes_on
        return self

    @property
    def tokens(self) -> Any:
        """int64 [rows, longest]: new tokens only, EOS included, `pad_id` after it."""
        if self._tokens is None:
            self._tokens = like(self._decoded.tokens, self._device)
        return self._tokens

    @property
    def lengths(self) -> Any:
        """int64 [rows]."""
        return like(self._decoded.lengths, self._device)

    @property
    def finish_reasons(self) -> list[str]:
        """For each row "eos", "stop" or "length"."""
        if self._reasons is None:
            self._reasons = [_REASONS.get(code, "length") for code in self._decoded.finish.tolist()]
        return self._reasons

    @property
    def logprobs(self) -> Any:
        """float32 [rows, longest] if asked for: the model's own, before temperature, bias and penalties."""
        return None if self._decoded.logprobs is None else like(self._decoded.logprobs, self._device)

    @property
    def attention(self) -> list[Any] | None:
        """If asked for: for each row, float32 [its tokens, its source's length]."""
        weights = self._decoded.attention
        return None if weights is None else [like(row, self._device) for row in weights]

    @property
    def scores(self) -> Any:
        """float32 [rows] after a beam search: what it ranked the results by."""
        return None if self._scores is None else like(self._scores, self._device)

    @property
    def text(self) -> list[str]:
        """For each row, without its EOS and the tokenizer's special tokens."""
        if self._tokenizer is None:
            raise missing_tokenizer("`text`")
        if self._text is None:
            decoded = self._decoded
            ends = decoded.lengths - (decoded.finish == Finish.EOS.value)
            contexts = self._contexts or [Context()]
            self._text = [
                self._tokenizer.decode(
                    decoded.tokens[k, : ends[k]].tolist(),
                    contexts[k * len(contexts) // len(ends)],
                    final=not self._goes_on or reason != "length",
                )
                for k, reason in enumerate(self.finish_reasons)
            ]
        return self._text

    def __repr__(self) -> str:
        return f"Generation(tokens={self.tokens!r}, finish_reasons={self.finish_reasons!r})"
