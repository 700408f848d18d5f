"""A lock that `fork` cannot leave held."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """Call it for this process's lock: a forked child does not have the thread that holds its parent's."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> threading.Lock:
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.Lock())
