"""Keeps daemon threads out of PyTorch while the interpreter shuts down.

Python ends such a thread when it next wants the GIL. Inside a PyTorch call, even one that only frees a
tensor, that aborts the whole process.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import traceback
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_SAFE_FILES = (__file__, os.path.join(_PACKAGE, "_backends", "native", "engine.py"))
_PAUSE_SECONDS = 5  # not for ever, since a later exit handler may be waiting for the thread's work
_LOOKS, _LOOK_SECONDS = 50, 0.02
_paused: set[int] = set()
_is_exiting = False


def pause_if_exiting() -> None:
    """Call before work in PyTorch, and between the steps of long work."""
    if _is_exiting and threading.current_thread().daemon and threading.get_ident() not in _paused:
        _paused.add(threading.get_ident())
        time.sleep(_PAUSE_SECONDS)


def _is_busy(top: FrameType) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(top))
    return top.f_code.co_filename not in _SAFE_FILES and any(name.startswith(_PACKAGE) for name in files)


@atexit.register
def _let_threads_pause() -> None:
    global _is_exiting
    _is_exiting = "torch" in sys.modules
    for _ in range(_LOOKS if _is_exiting and threading.active_count() > 1 else 0):
        time.sleep(_LOOK_SECONDS)
        if not any(map(_is_busy, sys._current_frames().values())):
            return
