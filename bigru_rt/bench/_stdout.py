"""Keeps other people's prints, native ones included, out of the report."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator


def _flush() -> None:
    sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def stdout_to(descriptor: int) -> Iterator[None]:
    _flush()
    original = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(original, 1)
        os.close(original)
