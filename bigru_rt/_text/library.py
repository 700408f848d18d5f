"""One interface over the `tokenizers` package, whose API and file format changed in release 1.0."""

from __future__ import annotations

import json
from typing import Any

from .old_format import to_old_format


class Library:
    """A loaded tokenizer. Any number of threads may use it."""

    def __init__(self, text: str) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise ImportError("text needs the tokenizers package: pip install tokenizers") from error
        is_old = not hasattr(tokenizers.Tokenizer, "compile")

        def loaded(spec: dict[str, Any]) -> Any:
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
            return tokenizer if is_old else tokenizer.compile()

        try:
            spec = json.loads(text)
            if is_old and spec["version"] != "1.0":
                spec = to_old_format(spec)
            self._for_inputs = self._plain = loaded(spec)
            if spec.get("truncation") or spec.get("padding"):
                self._plain = loaded(spec | {"truncation": None, "padding": None})
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"tokenizers {tokenizers.__version__} cannot read the model's tokenizer: {error}"
            ) from error
        self.truncates = bool(spec.get("truncation"))
        self.marks_word_ends = '"BPEDecoder"' in json.dumps(spec.get("decoder"))
        model = spec["model"]
        unknown = model.get("unk_token")
        self.unknown_id: int | None = self._plain.token_to_id(unknown) if unknown else model.get("unk_id")
        added = spec.get("added_tokens", ())
        self.special: dict[int, str] = {
            self._plain.token_to_id(each["content"]): each["content"] for each in added if each["special"]
        }

    def encode(self, text: str, as_input: bool = False) -> list[int]:
        """An input gets the tokenizer's special tokens, truncation and padding. Other text gets none."""
        tokenizer = self._for_inputs if as_input else self._plain
        try:
            text.encode()  # the library's own message for a lone surrogate does not name the cause
            return tokenizer.encode(text, add_special_tokens=as_input).ids
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"the tokenizer cannot encode {text[:60]!r}: {error}") from error

    def decode(self, tokens: list[int], skip_special: bool = True) -> str:
        return self._plain.decode(tokens, skip_special_tokens=skip_special)

    def piece(self, token: int) -> str | None:
        """The token's entry in the vocabulary, which may be smaller than the model's."""
        return self._plain.id_to_token(token)

    def size(self) -> int:
        return self._plain.get_vocab_size()
