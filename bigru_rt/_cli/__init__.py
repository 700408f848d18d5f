"""The `bigru-rt` command. Each subcommand is a module with `HELP`, `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from . import convert, embed, generate, info, perplexity, report
from .messages import describe, say

_COMMANDS = {
    "generate": generate,
    "embed": embed,
    "perplexity": perplexity,
    "convert": convert,
    "info": info,
    "report": report,
}
# What a shell reports for a process that the signal has ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bigru-rt", description="Run compiled GRU models.", epilog="Try: bigru-rt generate hello"
    )
    parser.add_argument("--version", action="version", version=f"bigru-rt {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if argv and argv[0] in _COMMANDS and "--" not in argv:
        # Only a parser without subcommands takes options in between positional arguments.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv or ["--help"])


class _ClosedOutput(io.TextIOBase):
    def write(self, text: str) -> int:
        if text:
            raise OSError(errno.EBADF, "standard output is closed")
        return 0


def _drop_unwritable_output() -> None:
    """Otherwise Python tries again as it exits, and prints the error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    # Python has None for a stream that was closed when it started.
    sys.stdout, sys.stderr = sys.stdout or _ClosedOutput(), sys.stderr or io.StringIO()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(
                "warning", str(message).removeprefix("bigru_rt: ")
            )
            args = _parse(sys.argv[1:] if argv is None else argv)
            status = args.run(args)
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return _BROKEN_PIPE
    except (ValueError, OSError, ImportError, MemoryError) as error:
        say("error", describe(error))
        return 1
    finally:
        _drop_unwritable_output()
