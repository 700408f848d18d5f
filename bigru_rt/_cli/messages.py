"""One-line messages on standard error."""

import sys


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory; try a smaller --batch-size"
    return str(error) or type(error).__name__


def say(kind: str, message: str) -> None:
    print(f"bigru-rt: {kind}: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
