"""One row of a source as it was written, and the keys that name its parts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from .lines import Line
from .model import Field

ID_KEYS = ("tokens", "ids", "input_ids")
_USUAL_KEYS = ("input", "source", "text", *ID_KEYS)


class Record(NamedTuple):
    line: Line
    # Tab-separated parts, a list of parts, a table's row by column, any JSON value, a message, or nothing.
    kind: Literal["line", "parts", "cells", "json", "error", "blank"]
    value: Any = None


def plain_record(line: Line) -> Record:
    return Record(line, "line", line.text) if line.text.strip() else Record(line, "blank")


class Layout:
    """The parts that a command needs of a row. `chosen` are the keys that `--field` gave."""

    def __init__(self, fields: Sequence[Field], chosen: Sequence[str]) -> None:
        if len(chosen) > len(fields):
            names = ", ".join(field.name for field in fields)
            raise ValueError(f"--field is given {len(chosen)} times, but a row has only {names}")
        self.fields, self.chosen = fields, chosen
        self.needed = [field for field in fields if not field.is_optional]
        self.keys = {field.name: [field.name] for field in fields}  # for each part, the best key first
        self.keys[fields[0].name] += [*_USUAL_KEYS, *["prompt"] * fields[0].is_input]
        self.keys |= {field.name: [key] for field, key in zip(fields, chosen)}
        self.known = ["id", *(key for keys in self.keys.values() for key in keys)]

    def assign(self, present: Collection[str]) -> dict[str, str]:
        """The key that each part is read from, for the parts that are there."""
        assigned: dict[str, str] = {}
        for name, keys in self.keys.items():
            if found := [key for key in keys if key in present and key not in assigned.values()]:
                assigned[name] = found[0]
        return assigned

    def missing(self, present: Collection[str]) -> list[str]:
        """The parts that are needed and not there."""
        assigned = self.assign(present)
        return [field.name for field in self.needed if field.name not in assigned]
