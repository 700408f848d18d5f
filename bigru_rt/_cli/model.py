"""What the commands need to know of a model beyond its public methods."""

from __future__ import annotations

import argparse
import json
from typing import Any, NamedTuple

from .. import models
from .._api.entry_points import load


class Field(NamedTuple):
    """One thing that a row gives: an input of the model, a prompt or a target."""

    name: str
    takes_text: bool
    is_input: bool = False
    is_float: bool = False
    is_scalar: bool = False
    is_optional: bool = False


class Model:
    def __init__(self, args: argparse.Namespace) -> None:
        given = {name: getattr(args, name) for name in ("device", "threads", "precision")}
        options = {name: value for name, value in given.items() if value is not None}
        self.name = args.model or "the built-in pronouncer"
        self.compiled: Any = load(args.model, **options) if args.model else models.pronouncer(**options)
        self._core = core = self.compiled._core
        self.signature = core.signature
        self.has_text = core.tokenizer is not None
        reads_text = self.has_text or core.source_tokenizer is not None
        self.inputs = [
            Field(
                spec.name,
                takes_text=reads_text and not spec.is_float and len(spec.shape) == 1,
                is_input=True,
                is_float=spec.is_float,
                is_scalar=not spec.shape,
            )
            for spec in self.signature.inputs
        ]

    def require_decoder(self) -> None:
        if not self.signature.vocabulary:
            raise ValueError(f"{self.name} does not decode; use `bigru-rt embed`")

    def unknown_id(self, field: Field) -> int | None:
        """The token that stands for text outside the vocabulary, if there is one."""
        return self._core.text(field.name, source=field.is_input).unknown_id

    def value(self, field: Field, given: Any) -> Any:
        """Text becomes token ids here, so that one batch may mix the two."""
        if isinstance(given, str):
            if not field.takes_text:
                raise ValueError(f"{field.name} is text, but the model has no tokenizer for it")
            return self._core.encoded(given, field.name, source=field.is_input)[0].tolist()
        items = [given] if field.is_scalar else given
        kinds = (int, float, bool, list) if field.is_input else (int,)
        if not isinstance(items, list) or not all(type(item) in kinds for item in items):
            listed = "a list of numbers" if field.is_float else "text or a list of token ids"
            wanted = "a number" if field.is_scalar else listed
            raise ValueError(f"{field.name} must be {wanted}, not {json.dumps(given)[:60]}")
        return given
