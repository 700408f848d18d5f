"""Times one engine for a turn, and sums its turns up."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ._job import Job, Runner, Streamer
from ._results import Timing

FEWEST_FOR_P99 = 100
_SETTLE_WINDOW, _SETTLE_WINDOWS = 0.02, 50
# It ends by itself if the benchmark is killed.
_SPIN = """
import os, sys
print(flush=True)
while os.getppid() == int(sys.argv[1]):
    sum(range(100_000))
"""


def settle() -> None:
    """Waits until the last engine's threads have stopped spinning, for a second at most."""
    for _ in range(_SETTLE_WINDOWS):
        used = time.process_time()
        time.sleep(_SETTLE_WINDOW)
        if time.process_time() - used < _SETTLE_WINDOW / 10:
            return


@contextlib.contextmanager
def busy_core() -> Iterator[int]:
    """A process that keeps one of our cores busy. Gives its id."""
    with subprocess.Popen(
        [sys.executable, "-I", "-c", _SPIN, str(os.getpid())], stdout=subprocess.PIPE
    ) as child:
        try:
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(child.pid, {max(os.sched_getaffinity(0))})
            assert child.stdout is not None
            child.stdout.readline()
            yield child.pid
        finally:
            child.kill()


def _percentile_ms(seconds: list[float], percent: int) -> float | None:
    enough = len(seconds) >= (FEWEST_FOR_P99 if percent == 99 else 1)
    return float(np.percentile(seconds, percent)) * 1e3 if enough else None


@dataclass
class Samples:
    """In seconds."""

    requests: list[float] = field(default_factory=list)
    one_token_requests: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)

    def take_turn(self, runner: Runner, job: Job, seconds: float, fewest_gaps: int) -> None:
        runner.activate()
        settle()
        gc.disable()  # as timeit does: a collection would be charged to whichever engine met it
        try:
            runner.run(job, job.requests[0])
            self.requests += _whole(runner, job, seconds / 2 if job.new_tokens else seconds)
            if job.new_tokens > 1:
                self.one_token_requests += _whole(runner, replace(job, new_tokens=1), seconds / 10)
            if job.new_tokens and isinstance(runner, Streamer):
                self._stream(runner, job, seconds * 0.4, fewest_gaps if job.new_tokens > 1 else 0)
        finally:
            gc.enable()

    def _stream(self, runner: Streamer, job: Job, seconds: float, fewest_gaps: int) -> None:
        deadline, wanted = time.perf_counter() + seconds, len(self.gaps) + fewest_gaps
        for request in itertools.cycle(job.requests):
            begin = time.perf_counter()
            arrivals = [time.perf_counter() for _ in runner.stream(job, request)]
            self.first_tokens.append(arrivals[0] - begin)
            self.gaps += [later - earlier for earlier, later in itertools.pairwise(arrivals)]
            if arrivals[-1] >= deadline and len(self.gaps) >= wanted:
                return

    def summary(self, job: Job) -> Timing:
        request_ms, one_token_ms = (
            float(np.median(self.requests)) * 1e3,
            _percentile_ms(self.one_token_requests, 50),
        )
        has_steps = one_token_ms is not None and one_token_ms < request_ms
        return Timing(
            request_ms=request_ms,
            request_p99_ms=_percentile_ms(self.requests, 99),
            first_token_ms=_percentile_ms(self.first_tokens, 50),
            token_p50_ms=_percentile_ms(self.gaps, 50),
            token_p99_ms=_percentile_ms(self.gaps, 99),
            fused_step_ms=(request_ms - (one_token_ms or 0)) / (job.new_tokens - 1) if has_steps else None,
            tokens_per_second=job.rows * (job.new_tokens or job.length or 1) / request_ms * 1e3,
            requests_timed=len(self.requests),
            tokens_timed=len(self.gaps),
        )


def _whole(runner: Runner, job: Job, seconds: float) -> list[float]:
    times, deadline = [], time.perf_counter() + seconds
    for request in itertools.cycle(job.requests):
        begin = time.perf_counter()
        runner.run(job, request)
        end = time.perf_counter()
        times.append(end - begin)
        if end >= deadline:
            break
    return times
