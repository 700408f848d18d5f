"""Rows from JSON: one value a line, or an array of rows, indented or not."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .lines import Line, require_text
from .records import Layout, Record

_ROW = re.compile(r'\s*(\{\s*"|\[[\[\s]*-?\d[-+.,eE\d\s\[\]]*\]\s*$)')
_NOT_SPACE = re.compile(r"\S")


def _holds_rows(value: Any, layout: Layout) -> bool:
    """An array of numbers is one row, unless it has more axes than a row has."""
    axes = 0
    while isinstance(value, list) and value:
        axes, value = axes + 1, value[0]
    return axes > (0 if isinstance(value, (str, dict)) else layout.fields[0].rank)


def _begins_document(text: str, layout: Layout) -> bool:
    """Whether a first line is an array of rows, or an array or an object that goes on in the next line."""
    try:
        return _holds_rows(json.loads(text), layout)
    except json.JSONDecodeError as error:
        return text.lstrip().startswith(("[", "{")) and error.pos >= len(text.rstrip())
    except RecursionError:
        return False


def looks_like_json(text: str, layout: Layout) -> bool:
    return bool(_ROW.match(text)) or _begins_document(text, layout)


def _refusal(line: Line, error: Exception, hint: str) -> Record:
    if not isinstance(error, json.JSONDecodeError):
        return Record(line, "error", "it is nested too deeply")
    return Record(line, "error", f"it is not JSON ({error.msg}: column {error.colno}){hint}")


def _parsed(line: Line, hint: str) -> Record:
    try:
        return Record(line, "json", json.loads(line.text)) if line.text.strip() else Record(line, "blank")
    except (json.JSONDecodeError, RecursionError) as error:
        return _refusal(line, error, hint)


def _document(lines: list[Line], layout: Layout, hint: str) -> Iterator[Record]:
    """Values that may span lines. An array of rows gives a record for each."""
    for line in lines:
        try:
            require_text(line.text)
        except ValueError as error:
            raise ValueError(f"{line.place}: {error}") from None
    text, decoder = "\n".join(line.text for line in lines), json.JSONDecoder()
    end = counted = number = 0  # `number` is that of the line at `counted`
    while start := _NOT_SPACE.search(text, end):
        number, counted = number + text.count("\n", counted, start.start()), start.start()
        line = lines[number]._replace(may_wait=False)
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (json.JSONDecodeError, RecursionError) as error:
            yield _refusal(lines[getattr(error, "lineno", number + 1) - 1], error, hint)
            return
        if value != [] and not _holds_rows(value, layout):
            yield Record(line, "json", value)
            continue
        for k, item in enumerate(value, 1):
            place, position = f"{line.place}, item {k}", lines[-1].position * k / len(value)
            yield Record(Line(place, "", position, may_wait=False), "json", item)


def json_records(
    first: Line, rest: Iterator[Line], layout: Layout, may_span: bool, hint: str
) -> Iterator[Record]:
    """A document is read whole before any of its rows is answered."""
    lines = itertools.chain([first], rest)
    if not (may_span and _begins_document(first.text, layout)):
        return (_parsed(line, hint) for line in lines)
    return _document(list(lines), layout, hint)
