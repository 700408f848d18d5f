"""From a record to what the model takes for one row."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

from .lines import require_text
from .model import Field, Model
from .records import ID_KEYS, Layout, Record


class Row(NamedTuple):
    place: str
    values: list[Any]  # one for each field, with token ids in place of text
    labels: dict[str, Any]  # what JSON output repeats, to tie a result to its input
    has_unknown_text: bool


def _numbers(text: str, field: Field) -> Any:
    items = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    try:
        if field.rank > 1 and text.lstrip().startswith("["):
            return json.loads(text)
        numbers = [(float if field.is_float else int)(item) for item in items]
    except (ValueError, RecursionError):
        wanted = "numbers" if field.is_float else "token ids"
        why = "" if field.takes_text else "; the model has no tokenizer for text"
        raise ValueError(f"{field.name} must be {wanted}, such as 3 14 15, not {text[:60]!r}{why}") from None
    return numbers[0] if not field.rank and len(numbers) == 1 else numbers


class RowParser:
    def __init__(self, model: Model, layout: Layout, has_ids: bool) -> None:
        """With `has_ids`, parts that could be text are token ids."""
        self._model, self._layout, self._has_ids = model, layout, has_ids
        self._needed_names = " and ".join(field.name for field in layout.needed)

    def __call__(self, record: Record) -> Row:
        require_text(record.line.text)
        fields, given = self._layout.fields, self._parts(record)
        values = self._model.values(fields, given)
        has_id = isinstance(record.value, dict) and "id" in record.value
        labels = {"id": record.value["id"]} if has_id else {}
        labels["input"] = given if len(given) > 1 else next(iter(given.values()))
        has_unknown_text = any(
            isinstance(given.get(field.name), str) and self._model.unknown_id(field) in ids
            for field, ids in zip(fields, values)
        )
        return Row(record.line.place, values, labels, has_unknown_text)

    def _parts(self, record: Record) -> dict[str, Any]:
        kind, value, needed = record.kind, record.value, self._layout.needed
        if kind == "error":
            raise ValueError(value)
        if kind == "cells":
            return self._from_cells(value)
        if kind == "json" and isinstance(value, dict):
            return {name: value[key] for name, key in self._keys_in(value).items()}
        if kind == "json":
            if len(needed) > 1:
                raise ValueError(f"it must be an object with {self._needed_names}")
            return {needed[0].name: value}
        parts = value.split("\t", len(needed) - 1) if kind == "line" else value
        if len(parts) < len(needed):
            raise ValueError(f"it needs {self._needed_names}, with a tab between them")
        return {field.name: self._typed(part, field) for field, part in zip(needed, parts)}

    def _typed(self, text: str, field: Field, key: str = "") -> Any:
        if self._has_ids or not field.takes_text:
            return _numbers(text, field)
        if key in ID_KEYS:
            with contextlib.suppress(ValueError):
                return _numbers(text, field)
        return text

    def _from_cells(self, cells: dict[str, str]) -> dict[str, Any]:
        keys = self._keys_in(cells)
        return {
            field.name: self._typed(cells[key], field, key)
            for field in self._layout.fields
            if (key := keys.get(field.name)) is not None and (cells[key] or not field.is_optional)
        }

    def _keys_in(self, record: dict[str, Any]) -> dict[str, str]:
        present = [key for key, value in record.items() if value is not None]
        assigned = self._layout.assign(present)
        if missing := self._layout.missing(present):
            keys = self._layout.keys[missing[0]]
            if null := [key for key in keys if key in record and key not in present]:
                raise ValueError(f"its {null[0]!r} is null")
            others = ", ".join(key for key in present if key not in assigned.values()) or "no others"
            raise ValueError(f"it has no {keys[0]!r} (it has {others}); name the key with --field")
        return assigned
