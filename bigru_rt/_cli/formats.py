"""Which format a source has, by `--format`, its name and its first line."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

from .json_input import json_records, looks_like_json
from .lines import require_text
from .records import Layout, Record, plain_record
from .sources import Source
from .table_input import table_records

FORMATS = ("auto", "text", "ids", "csv", "tsv", "json", "jsonl")
_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
}


def read_records(source: Source, layout: Layout, form: str) -> Iterator[Record]:
    lines = source.lines
    if source.is_arguments and form in ("csv", "tsv"):
        raise ValueError(f"--format {form} is for files and standard input")
    first = next((line for line in lines if source.is_arguments or line.text.strip()), None)
    if first is None:
        return iter(())
    is_typed = source.is_arguments or source.is_interactive
    named = _BY_SUFFIX.get(os.path.splitext(source.name)[1].lower())
    if form == "auto" and named != "json" and looks_like_json(first.text, layout):
        return json_records(first, lines, layout, not is_typed, "; for plain text use --format text")
    if form == "auto":
        form = named or ("json" if layout.chosen and is_typed else "auto")
    if form in ("json", "jsonl"):
        if source.name.lower().endswith(".json") and first.text.strip() == "[]":
            first = first._replace(text="")
        return json_records(first, lines, layout, not is_typed, hint="")
    if form == "ids" and named in ("csv", "tsv"):
        form = named
    if source.is_arguments:
        return (Record(line, "line", line.text) for line in itertools.chain([first], lines))
    if form in ("text", "ids") or (form == "auto" and is_typed):
        return map(plain_record, itertools.chain([first], lines))
    try:
        require_text(first.text)
    except ValueError as error:
        raise ValueError(f"{first.place}: {error}") from None
    return table_records(first, lines, layout, None if form == "auto" else form)
