"""What `generate`, `embed` and `perplexity` share: their options, and the loop over batches of rows."""

from __future__ import annotations

import argparse
import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from .formats import FORMATS, read_records
from .messages import say
from .model import Field, Model
from .progress import Progress
from .records import Layout, Record
from .rows import Row, RowParser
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
    add("-i", "--input", action="extend", nargs="+", metavar="FILE", help="text, CSV, TSV or JSON files")
    add("--format", choices=FORMATS, default="auto", help="of the input (default: auto)")
    add(
        "--field",
        action="append",
        default=[],
        metavar="KEY",
        help="column or JSON key to read; repeat for the next",
    )
    add("--encoding", type=_encoding, help="of files without a byte-order mark (default: UTF-8 or UTF-16)")
    add = parser.add_argument_group("model").add_argument
    about = "a saved model" + " (default: the built-in pronouncer)" * has_default_model
    add("-m", "--model", required=not has_default_model, metavar="FILE", help=about)
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--threads", type=positive, metavar="N")
    add(
        "--precision",
        help="of the weights: float32, bfloat16, bfloat16_dot, float16 or int8 (default: as saved)",
    )
    add("--batch-size", type=positive, default=256, metavar="N", help="rows at a time (default: 256)")


class Job:
    def __init__(self, args: argparse.Namespace, model: Model, fields: Sequence[Field]) -> None:
        self._layout, self._format = Layout(fields, args.field), args.format
        self._parse = RowParser(model, self._layout, has_ids=args.format == "ids")
        self._sources = find_sources(args)
        self._batch_size = args.batch_size
        self._has_warned = False
        self.rows_done = 0

    def run(self, compute: Compute, write: Write) -> None:
        """Writes every row before a bad one, and then raises. At a terminal, a bad line is only reported."""
        with closing(Progress(self._sources)) as progress:
            before = 0  # the size of the sources that are done
            for source in self._sources:
                if source.is_interactive:
                    say("note", "reading lines from the terminal; Ctrl-D ends")
                for batch in self._batches(read_records(source, self._layout, self._format)):
                    try:
                        for rows, results in self._answers(batch, compute):
                            progress.make_room()
                            self._warn_of_unknown_text(rows)
                            write(rows, results)
                            self.rows_done += len(rows)
                    except ValueError as error:
                        if not source.is_interactive:
                            raise
                        say("error", str(error))
                    progress.advance(before + batch[-1].line.position, self.rows_done)
                before += source.size or 0

    def _batches(self, records: Iterator[Record]) -> Iterator[list[Record]]:
        batch: list[Record] = []
        for record in records:
            if record.kind != "blank":
                batch.append(record)
            if batch and (record.line.may_wait or len(batch) == self._batch_size):
                yield batch
                batch = []
        if batch:
            yield batch

    def _warn_of_unknown_text(self, rows: Sequence[Row]) -> None:
        places = [row.place for row in rows if row.has_unknown_text]
        if places and not self._has_warned:
            self._has_warned = True
            say("warning", f"{places[0]} is the first with text that the model's tokenizer does not know")

    def _answers(
        self, records: Sequence[Record], compute: Compute
    ) -> Iterator[tuple[list[Row], Sequence[Any]]]:
        """Halves a batch that fails until the first bad line stands alone."""
        try:
            rows = [self._parse(record) for record in records]
            results = compute([list(column) for column in zip(*(row.values for row in rows))], self.rows_done)
        except (ValueError, TypeError) as error:
            if len(records) == 1:
                raise ValueError(f"{records[0].line.place}: {_ROW_IN_MESSAGE.sub('', str(error))}") from None
        else:
            yield rows, results
            return
        yield from self._answers(records[: len(records) // 2], compute)
        yield from self._answers(records[len(records) // 2 :], compute)
