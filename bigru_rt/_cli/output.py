"""Where results go. Each batch is in the file before the next one starts."""

from __future__ import annotations

import argparse
import io
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

import numpy as np


def add_output_arguments(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help="where to write (default: standard output)")
    group.add_argument("--json", action="store_true", help="write JSON Lines, as an output named .jsonl does")
    return group


def wants_json(args: argparse.Namespace) -> bool:
    return args.json or (args.output or "").lower().endswith((".jsonl", ".ndjson"))


@contextmanager
def line_writer(path: str | None) -> Iterator[Callable[[Iterable[str]], None]]:
    is_file = path not in (None, "-")
    if not is_file and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    with (
        open(str(path), "w", encoding="utf-8", errors="backslashreplace")
        if is_file
        else nullcontext(sys.stdout)
    ) as stream:

        def write(lines: Iterable[str]) -> None:
            stream.write("".join(f"{line}\n" for line in lines))
            stream.flush()

        yield write


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(record: dict[str, Any]) -> str:
    """JSON has no infinity, so that becomes null."""
    try:
        return json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(record), ensure_ascii=False)


class GrowingArray:
    """A .npy file that is whole after every batch, however the process ends."""

    def __init__(self, file: BinaryIO, empty: np.ndarray) -> None:
        if not file.seekable():
            raise ValueError(f"{file.name} must be a regular file, since its header changes as it grows")
        self._file = file
        self.shape, self._dtype = empty.shape, empty.dtype
        self._write_header()

    def append(self, rows: np.ndarray) -> None:
        if not self.shape[0]:
            self.shape, self._dtype = (0, *rows.shape[1:]), rows.dtype
            self._file.truncate(0)
            self._write_header()
        self._file.write(rows.tobytes())
        self.shape = (self.shape[0] + len(rows), *self.shape[1:])
        self._write_header()

    def _write_header(self) -> None:
        # NumPy pads the header so that the number of rows can grow in place.
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": self.shape}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)
        self._file.seek(0, io.SEEK_END)
