"""What the commands need to know of a model beyond its public methods."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import load, models
from .._runtime import Context


class Field(NamedTuple):
    """One thing that a row gives: an input of the model, a prompt or a target."""

    name: str
    takes_text: bool
    is_input: bool = False
    is_float: bool = False
    rank: int = 1  # of one row
    is_optional: bool = False


class Model:
    def __init__(self, args: argparse.Namespace) -> None:
        given = {name: getattr(args, name) for name in ("device", "threads", "precision")}
        options = {name: value for name, value in given.items() if value is not None}
        self.name = args.model or "the built-in pronouncer"
        self.compiled: Any = load(args.model, **options) if args.model else models.pronouncer(**options)
        self._model = model = self.compiled._model
        self.signature = model.signature
        if self.signature.is_stream:
            raise ValueError(f"{self.name} holds a streamer, which only Python and C can feed")
        self.has_text = model.tokenizer is not None
        reads_text = self.has_text or model.source_tokenizer is not None
        self.inputs = [
            Field(
                spec.name,
                takes_text=reads_text and not spec.is_float and len(spec.shape) == 1,
                is_input=True,
                is_float=spec.is_float,
                rank=len(spec.shape),
            )
            for spec in self.signature.inputs
        ]

    def require_decoder(self) -> None:
        if not self.signature.vocabulary:
            raise ValueError(f"{self.name} does not decode; use `bigru-rt embed`")

    def unknown_id(self, field: Field) -> int | None:
        """The token that stands for text outside the vocabulary, if there is one."""
        return self._model.tokenizer_for(field.name, source=field.is_input).unknown_id

    def values(self, fields: Sequence[Field], given: dict[str, Any]) -> list[Any]:
        """One for each field. Text becomes token ids here, so that one batch may mix the two."""
        values, context = {}, Context()
        for field in reversed(fields):  # the prompt is last, and a target goes on from it
            part = given.get(field.name, [])
            values[field] = self._value(field, part, context)
            if not field.is_input:
                context = context.plus(values[field], part if isinstance(part, str) else "")
        return [values[field] for field in fields]

    def _value(self, field: Field, given: Any, context: Context) -> Any:
        if isinstance(given, str):
            if not field.takes_text:
                raise ValueError(f"{field.name} is text, but the model has no tokenizer for it")
            tokenizer, most = (
                self._model.tokenizer_for(field.name, field.is_input),
                self.compiled.limits.max_length,
            )
            if field.is_input:
                return tokenizer.encode_input(given, most, field.name)
            return tokenizer.encode_after(context, given, most, field.name)
        items = given if field.rank else [given]
        kinds = (int, float, bool, list) if field.is_input else (int,)
        if not isinstance(items, list) or not all(type(item) in kinds for item in items):
            listed = "a list of numbers" if field.is_float else "text or a list of token ids"
            wanted = listed if field.rank else "a number"
            raise ValueError(f"{field.name} must be {wanted}, not {json.dumps(given)[:60]}")
        if not field.is_input and not all(0 <= token < 2**31 for token in given):
            raise ValueError(
                f"{field.name} holds {min(given) if min(given) < 0 else max(given)}, which is not a token id"
            )
        return given
