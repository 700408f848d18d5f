"""What `generate`, `embed` and `perplexity` share: their options, and the loop over batches of rows."""

from __future__ import annotations

import argparse
import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from .lines import Line
from .messages import say
from .model import Field, Model
from .progress import Progress
from .rows import FORMATS, Row, RowParser
from .sources import find_sources

# Takes a column for each field, and the number of rows done before these. Gives a result for each row.
Compute = Callable[[list[list[Any]], int], Sequence[Any]]
Write = Callable[[Sequence[Row], Sequence[Any]], None]
_ROW_IN_MESSAGE = re.compile(r"^row 0 of | of row 0|(?<=^row) 0")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return codecs.lookup(name).name


def add_job_arguments(parser: argparse.ArgumentParser, *, has_default_model: bool) -> None:
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="one row each (default: standard input)")
    add = parser.add_argument_group("input").add_argument
    add("-i", "--input", action="extend", nargs="+", metavar="FILE", help="files with one row a line")
    add("--format", choices=FORMATS, default="auto", help="what a line holds (default: auto)")
    add("--field", action="append", default=[], metavar="KEY", help="JSON key to read; repeat for the next")
    add("--encoding", type=_encoding, help="of files without a byte-order mark (default: UTF-8 or UTF-16)")
    add = parser.add_argument_group("model").add_argument
    about = "a saved model" + " (default: the built-in pronouncer)" * has_default_model
    add("-m", "--model", required=not has_default_model, metavar="FILE", help=about)
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=positive, metavar="N")
    add("--precision", help="of the weights: float32, bfloat16, float16 or int8 (default: as saved)")
    add("--batch-size", type=positive, default=256, metavar="N", help="rows at a time (default: 256)")


class Job:
    def __init__(self, args: argparse.Namespace, model: Model, fields: Sequence[Field]) -> None:
        if len(args.field) > len(fields):
            names = ", ".join(field.name for field in fields)
            raise ValueError(f"--field is given {len(args.field)} times, but a row has only {names}")
        self._sources = [
            (source, RowParser(model, fields, source.name, args.format, args.field))
            for source in find_sources(args)
        ]
        self._batch_size = args.batch_size
        self._has_warned = False
        self.rows_done = 0

    def run(self, compute: Compute, write: Write) -> None:
        """Writes every row before a bad one, and then raises. At a terminal, a bad line is only reported."""
        with closing(Progress([source for source, _ in self._sources])) as progress:
            for source, parse in self._sources:
                if source.is_interactive:
                    say("note", "reading lines from the terminal; Ctrl-D ends")
                for lines, size in source.blocks:
                    for begin in range(0, len(lines), self._batch_size):
                        batch = lines[begin : begin + self._batch_size]
                        try:
                            for rows, results in self._answers(batch, parse, compute):
                                progress.make_room()
                                self._warn_of_unknown_text(rows)
                                write(rows, results)
                                self.rows_done += len(rows)
                        except ValueError as error:
                            if not source.is_interactive:
                                raise
                            say("error", str(error))
                        progress.advance(size * len(batch) / len(lines), self.rows_done)

    def _warn_of_unknown_text(self, rows: Sequence[Row]) -> None:
        places = [row.place for row in rows if row.has_unknown_text]
        if places and not self._has_warned:
            self._has_warned = True
            say("warning", f"{places[0]} is the first with text that the model's tokenizer does not know")

    def _answers(
        self, lines: Sequence[Line], parse: RowParser, compute: Compute
    ) -> Iterator[tuple[list[Row], Sequence[Any]]]:
        """Halves a batch that fails until the first bad line stands alone."""
        try:
            rows = [parse(line) for line in lines]
            results = compute([list(column) for column in zip(*(row.values for row in rows))], self.rows_done)
        except (ValueError, TypeError) as error:
            if len(lines) == 1:
                raise ValueError(f"{lines[0].place}: {_ROW_IN_MESSAGE.sub('', str(error))}") from None
        else:
            yield rows, results
            return
        yield from self._answers(lines[: len(lines) // 2], parse, compute)
        yield from self._answers(lines[len(lines) // 2 :], parse, compute)
