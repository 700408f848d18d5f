"""Tells when a capture would meet no other thread's work.

In every capture mode, another thread's `torch.cuda.synchronize()` fails during a capture, and spoils it.
Until torch kept a random state for each capture, so did its dropout.
"""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

import psutil

# A thread counts as asleep once it has rested for as long as it has ever worked, within these seconds.
# So a library's idle helper soon does, and a trainer that waits for its next batch does not.
SHORTEST_REST, LONGEST_REST = 0.1, 10.0


class Activity(NamedTuple):
    cpu_seconds: float
    seen_at: float  # when it first had that many


class OtherThreads:
    def __init__(self) -> None:
        self._activity: dict[int, Activity] = {}
        self._next_look = 0.0  # a look reads a file for each of the process's threads

    def are_asleep(self) -> bool:
        others = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
        if not others:
            return True
        now = time.monotonic()
        if None in others or now < self._next_look:  # a thread has no id while it starts
            return False
        before, self._activity = self._activity, {}
        for thread, user_seconds, system_seconds in psutil.Process().threads():
            if thread in others:
                seen = Activity(user_seconds + system_seconds, now)
                known = before.get(thread, seen)
                self._activity[thread] = known if known.cpu_seconds == seen.cpu_seconds else seen
        if all(_has_rested(activity, now) for activity in self._activity.values()):
            return True
        self._next_look = now + SHORTEST_REST
        return False


def _has_rested(activity: Activity, now: float) -> bool:
    return now - activity.seen_at >= min(max(activity.cpu_seconds, SHORTEST_REST), LONGEST_REST)
