"""Rows from CSV and TSV, and whether a first line is a header."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .lines import Line
from .messages import say
from .records import Layout, Record, plain_record

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # in the order of preference
_NAME = re.compile(r"([^\W\d][\w.-]*)?")  # empty for the index that pandas writes
_NUMBERS = re.compile(r'[-+.,;eE\d\s\[\]"]*')
_MOST_TITLE_LINES = 10
_LONGEST_CELL = 2**31 - 1


class Header(NamedTuple):
    """A line as it reads if it is one."""

    names: list[str]  # a known key is in the layout's spelling
    delimiter: str
    is_spaced: bool  # whether a space follows each delimiter


def _as_header(text: str, form: str, layout: Layout) -> Header:
    """With the delimiter that shows the most known keys, and then the most columns."""
    spellings = {key.casefold(): key for key in layout.known}
    headers = []
    for delimiter in _DELIMITERS[form]:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        names = [cell.strip() for cell in cells]
        if not any(name in layout.chosen for name in names):
            names = [spellings.get(name.casefold(), name) for name in names]
        is_spaced = 0 < text.count(delimiter) == text.count(delimiter + " ")
        headers.append(Header(names, delimiter, is_spaced))
    return max(headers, key=lambda header: (len({*header.names} & {*layout.known}), len(header.names)))


def _cells(lines: Iterator[Line], header: Header) -> Iterator[tuple[list[Line], list[str] | csv.Error]]:
    """Each row's lines, and its cells or what is wrong with its quotes."""
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.text + "\n"

    reader = csv.reader(texts(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        cells: list[str] | csv.Error
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = error
        yield taken[:], cells
        taken.clear()


def _joined(lines: Sequence[Line]) -> Line:
    return lines[-1]._replace(place=lines[0].place, text="\n".join(line.text for line in lines))


def _by_column(line: Line, cells: list[str], header: Header) -> Record:
    names = header.names
    if not "".join(cells).strip() or [cell.strip() for cell in cells] == names:  # joined files repeat it
        return Record(line, "blank")
    if len(names) == 1 and any(cells[1:]):
        cells = [line.text]
    if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
        problem = f"it has {len(cells)} cells, but the header has {len(names)}"
        return Record(line, "error", f"{problem}; put quotes around text that holds {header.delimiter!r}")
    return Record(line, "cells", dict(zip(names, cells)))


def _with_header(lines: Iterator[Line], header: Header) -> Iterator[Record]:
    for taken, cells in _cells(lines, header):
        if not isinstance(cells, csv.Error):
            yield _by_column(_joined(taken), cells, header)
        elif header.delimiter == "\t":  # most programs write TSV without quoting
            yield from (_by_column(line, line.text.split("\t"), header) for line in taken)
        else:
            yield Record(_joined(taken), "error", f'its quotes do not pair up ({cells}); write " as ""')


def _without_header(lines: Iterator[Line], header: Header, layout: Layout) -> Iterator[Record]:
    for taken, cells in _cells(lines, header):
        if not isinstance(cells, csv.Error) and len(cells) == len(layout.needed) and "".join(cells).strip():
            yield Record(_joined(taken), "parts", cells)
        else:
            yield from map(plain_record, taken)


def _check_columns(line: Line, header: Header, layout: Layout) -> None:
    if missing := layout.missing(header.names):
        columns = ", ".join(map(repr, header.names))[:200]
        raise ValueError(
            f"{line.place}: it has no column {layout.keys[missing[0]][0]!r} (it has {columns}); "
            "name the column with --field, or use --format text if each line is a row"
        )
    for key in layout.assign(header.names).values():
        if header.names.count(key) > 1:
            raise ValueError(f"{line.place}: it has two columns named {key!r}")


def _titles(lines: Sequence[Line], form: str, layout: Layout) -> int:
    """How many of the lines stand above a header."""
    for count, line in enumerate(lines):
        names = _as_header(line.text, form, layout).names if line.text else []
        if not layout.missing(names) and (not count or len(names) > len(layout.needed)):
            return count
    return 0


def table_records(first: Line, rest: Iterator[Line], layout: Layout, form: str | None) -> Iterator[Record]:
    """`form` is "csv" or "tsv" if the user or the file's name says so. Otherwise it may be plain text."""
    csv.field_size_limit(_LONGEST_CELL)
    ahead = [first]
    while form and len(ahead) <= _MOST_TITLE_LINES and not ahead[-1].may_wait and (line := next(rest, None)):
        ahead.append(line)
    if titles := _titles(ahead, form or "csv", layout):
        say("warning", f"{ahead[titles].place} is taken as the header, and the lines above it are left out")
    first, rest = ahead[titles], itertools.chain(ahead[titles + 1 :], rest)

    header = _as_header(first.text, form or "csv", layout)
    names, needed = header.names, len(layout.needed)
    are_names = all(map(_NAME.fullmatch, names)) and not (header.is_spaced and not form)
    has_key, has_more = any(name in layout.known for name in names), len(names) > needed
    if layout.missing(names):
        is_header = bool(layout.chosen) or (has_more and are_names and bool(form or has_key))
    else:
        is_header = bool(form or layout.chosen) or (are_names and len(names) > 1)
    if is_header:
        _check_columns(first, header, layout)
        if not form and not layout.chosen and not {*names} <= {*layout.known}:
            say(
                "warning", f"{first.place} is taken as a header; use --format csv to say so, or --format text"
            )
        return _with_header(rest, header)

    is_doubtful = (are_names or has_more) if form else are_names and (has_key or has_more)
    if is_doubtful and not _NUMBERS.fullmatch(first.text):
        advice = "if it is a header, name the column with --field; if not, use --format text"
        say("warning", f"{first.place} is taken as a row; {advice}")
    lines = itertools.chain([first], rest)
    if form == "csv" and "\t" not in first.text and len(names) == needed:
        return _without_header(lines, header, layout)
    return map(plain_record, lines)
