"""From a line of text, token ids or JSON to what the model takes for one row."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .lines import Line, require_text
from .model import Field, Model

FORMATS = ("auto", "text", "ids", "jsonl")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*(\{\s*"|\[[\[\s]*-?\d[-+.,eE\d\s\[\]]*\]\s*$)')
_USUAL_KEYS = ("input", "source", "text", "tokens", "ids", "input_ids")


class Row(NamedTuple):
    place: str
    values: list[Any]  # one for each field, with token ids in place of text
    labels: dict[str, Any]  # what JSON output repeats, to tie a result to its input
    has_unknown_text: bool


def _numbers(text: str, field: Field) -> Any:
    items = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    try:
        numbers = [(float if field.is_float else int)(item) for item in items]
    except ValueError:
        wanted = "numbers" if field.is_float else "token ids"
        why = "" if field.takes_text else "; the model has no tokenizer for text"
        raise ValueError(f"{field.name} must be {wanted}, such as 3 14 15, not {text[:60]!r}{why}") from None
    return numbers[0] if field.is_scalar and len(numbers) == 1 else numbers


class RowParser:
    """For one source, whose name or first line settles the format."""

    def __init__(self, model: Model, fields: Sequence[Field], name: str, form: str, keys: Sequence[str]):
        self._model, self._fields, self._keys = model, fields, keys
        is_json = bool(keys) or name.lower().endswith(_JSON_SUFFIXES)
        self._format = "jsonl" if form == "auto" and is_json else form
        self._is_guessed = self._format == "auto"
        self._needed = [field for field in fields if not field.is_optional]

    def __call__(self, line: Line) -> Row:
        require_text(line.text)
        if self._format == "auto":
            self._format = "jsonl" if _JSON_START.match(line.text) else "text"
        record: dict[str, Any] = {}
        if self._format == "jsonl":
            parsed = self._json(line.text)
            record = parsed if isinstance(parsed, dict) else {}
            given = self._named(record) if parsed is record else self._whole(parsed)
        else:
            given = self._split(line.text)
        values = [self._model.value(field, given.get(field.name, [])) for field in self._fields]
        labels = {"id": record["id"]} if "id" in record else {}
        labels["input"] = given if len(given) > 1 else next(iter(given.values()))
        has_unknown_text = any(
            isinstance(given.get(field.name), str) and self._model.unknown_id(field) in ids
            for field, ids in zip(self._fields, values)
        )
        return Row(line.place, values, labels, has_unknown_text)

    def _split(self, text: str) -> dict[str, Any]:
        parts = text.split("\t", len(self._needed) - 1)
        if len(parts) < len(self._needed):
            raise ValueError(f"it needs {self._names()}, with a tab between them")
        is_text = self._format == "text"
        return {
            field.name: part if is_text and field.takes_text else _numbers(part, field)
            for field, part in zip(self._needed, parts)
        }

    def _json(self, text: str) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            hint = (
                "for plain text use --format text" if self._is_guessed else "JSON Lines has one value a line"
            )
            raise ValueError(f"it is not JSON ({error.msg}: column {error.colno}); {hint}") from None
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def _whole(self, value: Any) -> dict[str, Any]:
        if len(self._needed) > 1:
            raise ValueError(f"it must be an object with {self._names()}")
        return {self._needed[0].name: value}

    def _named(self, record: dict[str, Any]) -> dict[str, Any]:
        given = {}
        unused = {key: value for key, value in record.items() if value is not None}
        for k, field in enumerate(self._fields):
            keys = [field.name, *(_USUAL_KEYS if k == 0 else ()), *["prompt"] * (k == 0 and field.is_input)]
            keys = [*self._keys[k : k + 1]] or keys
            if found := [key for key in keys if key in unused]:
                given[field.name] = unused.pop(found[0])
            elif not field.is_optional:
                others = ", ".join(unused) or "no others"
                raise ValueError(f"it has no {keys[0]!r} (it has {others}); name the key with --field")
        return given

    def _names(self) -> str:
        return " and ".join(field.name for field in self._needed)
