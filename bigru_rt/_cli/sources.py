"""Where the lines come from: arguments, files or standard input."""

from __future__ import annotations

import argparse
import errno
import os
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

from .lines import Line, read_lines
from .messages import say

_STDIN = "-"


class Source(NamedTuple):
    name: str
    lines: Iterator[Line]
    size: int | None  # in bytes, if it is known
    is_interactive: bool = False
    is_arguments: bool = False


def _status(path: str) -> os.stat_result | None:
    if path != _STDIN:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        return status
    if sys.stdin is None:
        raise ValueError("there is no input: give text, --input FILE or standard input")
    try:
        return os.fstat(sys.stdin.fileno())
    except OSError:  # a stream in memory
        return None


def _file_lines(path: str, encoding: str | None) -> Iterator[Line]:
    with open(path, "rb") as stream:
        yield from read_lines(stream, path, encoding)


def _file(path: str, args: argparse.Namespace) -> Source:
    status = _status(path)
    size = status.st_size if status and stat.S_ISREG(status.st_mode) else None
    if status and size and _is_output(status, args):
        raise ValueError(f"the output would overwrite the input, {args.output}")
    if path != _STDIN:
        return Source(path, _file_lines(path, args.encoding), size)
    name = "standard input"
    return Source(name, read_lines(sys.stdin.buffer, name, args.encoding), size, sys.stdin.isatty())


def _is_output(status: os.stat_result, args: argparse.Namespace) -> bool:
    return (
        bool(args.output) and os.path.exists(args.output) and os.path.samestat(status, os.stat(args.output))
    )


def _arguments(texts: list[str]) -> Source:
    for text in texts:
        if os.path.splitext(text)[1] and os.path.isfile(text):
            if text.endswith(".bigru"):
                raise ValueError(f"{text} is a model; name it with --model")
            say("warning", f"{text} is taken as text; to read that file, use --input {text}")
    lines = [Line(f"argument {number}", text, number, False) for number, text in enumerate(texts, 1)]
    return Source("arguments", iter(lines), len(lines), is_arguments=True)


def find_sources(args: argparse.Namespace) -> list[Source]:
    """Looks at every file now, so that a wrong name costs neither work nor an old output."""
    if args.model and _is_output(os.stat(args.model), args):
        raise ValueError(f"the output would overwrite the model, {args.model}")
    if args.texts and args.input:
        raise ValueError("give either text or --input, not both")
    if args.texts and args.texts != [_STDIN]:
        return [_arguments(args.texts)]
    return [_file(path, args) for path in args.input or [_STDIN]]
