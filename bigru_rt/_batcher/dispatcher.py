"""The threads behind a batcher, for one engine in one process.

Jobs that the native engine can share run in its batch, on a thread that never needs the GIL. The others take
turns, each on a thread of its own. So does a job that has a fault in the batch: run again alone, it gets the
same fallback or error as a direct call.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import heapq
import itertools
import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from .._backends import native
from .._runtime import CompiledModel, decoded_steps
from .jobs import STREAM_WINDOW, Callbacks, Job, run_later
from .metrics import BOUNDS, Metrics

_DONE, _CANCELLED, _FAILED = range(3)  # the outcomes in `csrc/session/batcher.h`
_LONGEST_SLEEP = 3600.0
# Those of this process. They may outlive their batchers.
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


class Dispatcher:
    def __init__(
        self, model: CompiledModel, max_rows: int, max_waiting: int, metrics: Metrics, lock: Any
    ) -> None:
        """`lock` is the batcher's reentrant lock, which guards the metrics too."""
        self.model, self.placement = model, model.engine.placement
        self._max_rows, self._max_waiting, self._metrics = max_rows, max_waiting, metrics
        self._lock, self._changed = lock, threading.Condition(lock)
        self._jobs: dict[int, Job] = {}  # all that have not ended
        self._ids = itertools.count()
        self._deadlines: list[tuple[float, int]] = []  # a heap
        self._is_closing = False
        self._delivering = 0  # jobs that have ended, but whose callers have not heard yet
        self._waiting_for_turn: deque[Job] = deque()
        self._paused: set[Job] = set()  # streams that take turns, and wait for their readers
        self._rows_in_turn = 0
        self._alarm = threading.Event()  # where there is no native batch to wait on
        self._own = threading.local()

        engine = self.placement and self.placement.engine
        self._batch = engine.batcher(max_rows, BOUNDS) if isinstance(engine, native.NativeEngine) else None
        self._workers = []
        _dispatchers.add(self)
        try:
            if self._batch:
                self._workers = [self._start(self._batch.run_batch), self._start(self._batch.run_long_starts)]
            self._collector = self._start(self._collect)
        except BaseException:  # Ctrl-C may come once the collector has started
            if self._batch:
                self._batch.stop()
            self.close(cancel=False)
            raise

    def _start(self, work: Callable[..., None], *arguments: Any) -> threading.Thread:
        def run() -> None:
            self._own.is_ours = True
            work(*arguments)

        thread = threading.Thread(target=run, name="bigru_rt.Batcher", daemon=True)
        thread.start()
        return thread

    def submit(self, job: Job, timeout: float | None) -> None:
        """Call with the lock."""
        job.id, job.submitted, request = next(self._ids), time.monotonic(), job.request
        calls_user = request is not None and request.processor is not None
        fits = 0 < job.rows <= self._max_rows and not job.batch.misfit
        job.is_native = self._batch is not None and fits and not calls_user
        room = self._max_waiting - len(self._waiting_for_turn) - len(self._paused)
        if self._batch and job.is_native:
            is_taken = self._batch.submit(
                job.id, job.batch, request, STREAM_WINDOW if job.is_stream else None, room
            )
        else:
            room -= self._batch.metrics()[0] if self._batch else 0
            must_wait = bool(self._waiting_for_turn) or not self._has_room(job)
            is_taken = room >= must_wait or not (must_wait or job.is_stream)
        if not is_taken:
            self._metrics.outcomes["rejected"] += 1
            raise queue.Full(f"{self._max_waiting} requests are waiting already; see `max_waiting`")
        self._jobs[job.id] = job
        if timeout is not None:
            self._add_deadline(job.submitted + timeout, job.id)
        if not job.is_native:
            self._queue_for_turn(job)

    def cancel(self, job_id: int) -> None:
        if sys.is_finalizing():  # Python has stopped our threads, and one of them may hold the lock for good
            return
        later: Callbacks = {}
        self._end(job_id, None, concurrent.futures.CancelledError(), later)
        run_later(later)

    def grant(self, job: Job, steps: int) -> None:
        """Lets a stream draw that many more steps."""
        with self._lock:
            job.receiver.granted += steps
            if self._batch and job.is_native:
                self._batch.grant(job.id, steps)
            elif job in self._paused:
                self._paused.remove(job)
                self._queue_for_turn(job)

    def close(self, cancel: bool) -> None:
        """The threads end with the last job."""
        with self._lock:
            self._is_closing = True
            unfinished = list(self._jobs) if cancel else []
        for job_id in unfinished:
            self.cancel(job_id)
        self._wake()

    def join(self) -> None:
        """After `close`: waits for every job, but for streams that wait for their readers."""
        if getattr(self._own, "is_ours", False):  # from a callback, it would wait for itself
            return
        with self._lock:
            self._changed.wait_for(self._is_quiet)
            has_streams = bool(self._jobs)
        if not has_streams:
            self._collector.join()

    def _is_quiet(self) -> bool:
        are_paused = all(job.is_stream and job.receiver.is_full for job in list(self._jobs.values()))
        return are_paused and not self._delivering and not self._rows_in_turn

    def is_alive(self) -> bool:
        return self._collector.is_alive()

    def add_metrics(self, metrics: Metrics) -> None:
        """Call with the lock. Adds what the shared metrics do not hold yet."""
        metrics.queue_depth += len(self._waiting_for_turn) + len(self._paused)
        metrics.batch_size += self._rows_in_turn
        if self._batch:
            metrics.add_native(self._batch.metrics())

    def _end(self, job_id: int, result: Any, error: BaseException | None, later: Callbacks) -> None:
        """The first call for a job decides its outcome, and stops it if it is still running."""
        with self._lock:
            job = self._jobs.pop(job_id, None)
            if job is None:
                return
            self._delivering += 1
            self._metrics.outcomes[_outcome(error)] += 1
            if self._batch and job.is_native and error:
                self._batch.cancel(job_id)
            if not job.is_native and job in self._waiting_for_turn:
                self._waiting_for_turn.remove(job)
                self._begin_turns()
            self._paused.discard(job)
        try:
            job.receiver.end(result, error, later)
        finally:
            with self._lock:
                self._delivering -= 1
                self._note_change()

    def _note_change(self) -> None:
        if self._is_closing:
            self._changed.notify_all()
            if not self._jobs:
                self._wake()

    def _wake(self) -> None:
        if batch := self._batch:
            batch.wake()
        else:
            self._alarm.set()

    def _add_deadline(self, deadline: float, job_id: int) -> None:
        if len(self._deadlines) > 2 * len(self._jobs) + 64:  # most are for jobs that ended in time
            self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self._jobs)
        heapq.heappush(self._deadlines, (deadline, job_id))
        if self._deadlines[0][1] == job_id:
            self._wake()

    def _collect(self) -> None:
        """Passes on what the native batch has drawn, and ends the jobs whose time is up."""
        while (seconds := self._seconds_to_sleep()) is not None:
            later: Callbacks = {}
            if self._batch:
                for job_id, outcome, fields in self._batch.collect(seconds):
                    self._pass_on(job_id, outcome, fields, later)
            else:
                self._alarm.wait(seconds)
                self._alarm.clear()
            for job_id in self._overdue() if self._deadlines else ():
                self._end(job_id, None, TimeoutError("the request did not finish within its timeout"), later)
            run_later(later)
        if self._batch:
            self._batch.stop()
            for worker in self._workers:
                worker.join()
            with self._lock:
                self._metrics.add_native(self._batch.metrics())
                self._batch = None

    def _seconds_to_sleep(self) -> float | None:
        """None once there is nothing left to do."""
        with self._lock:
            if self._is_closing and not self._jobs:
                return None
            seconds = self._deadlines[0][0] - time.monotonic() if self._deadlines else _LONGEST_SLEEP
        return min(max(seconds, 0), _LONGEST_SLEEP)

    def _overdue(self) -> list[int]:
        overdue, now = [], time.monotonic()
        with self._lock:
            while self._deadlines and self._deadlines[0][0] <= now:
                overdue.append(heapq.heappop(self._deadlines)[1])
        return overdue

    def _pass_on(self, job_id: int, outcome: int | None, fields: Any, later: Callbacks) -> None:
        with self._lock:  # `submit` may not have listed the job yet
            job = self._jobs.get(job_id)
            if job is None:
                return
            if outcome is None:
                job.receiver.put(native.decoded_from(fields), later)
                self._note_change()
                return
            if outcome == _FAILED:
                job.is_native, job.is_rerun = False, True
                self._queue_for_turn(job)
                return
        result, error = None, None
        try:
            result = None if job.is_stream else job.result_of(fields)
        except Exception as failure:
            error = failure
        self._end(job_id, result, error, later)

    def _width(self, job: Job) -> int:
        return min(max(job.rows, 1), self._max_rows)

    def _has_room(self, job: Job) -> bool:
        return self._rows_in_turn + self._width(job) <= self._max_rows

    def _queue_for_turn(self, job: Job) -> None:
        self._waiting_for_turn.append(job)
        self._begin_turns()

    def _begin_turns(self) -> None:
        while self._waiting_for_turn and self._has_room(self._waiting_for_turn[0]):
            job = self._waiting_for_turn.popleft()
            self._rows_in_turn += self._width(job)
            if not job.is_rerun and job.steps is None:
                self._metrics.queue_time.observe(time.monotonic() - job.submitted)
            try:
                self._start(self._take_turn, job)
            except RuntimeError as error:  # the system allows no more threads
                self._finish_turn(job, None, error)

    def _take_turn(self, job: Job) -> None:
        result, error = None, None
        try:
            if request := job.request:
                request.on_step = lambda: self._after_step(job)
                request.on_feed = lambda: self._stop_if_ended(job)
            if not job.is_stream:
                result = job.run()
            elif not self._stream(job):
                return
        except BaseException as failure:
            error = failure
        if request := job.request:
            request.on_step = request.on_feed = None  # they would keep the job alive in a cycle
        self._finish_turn(job, result, error)

    def _finish_turn(self, job: Job, result: Any, error: BaseException | None) -> None:
        later: Callbacks = {}
        with self._lock:  # first, so that a caller who hears of the end finds the room free
            self._delivering += 1
            self._leave_turn(job)
        self._end(job.id, result, error, later)
        run_later(later)
        with self._lock:
            self._delivering -= 1
            self._note_change()

    def _leave_turn(self, job: Job) -> None:
        self._rows_in_turn -= self._width(job)
        self._begin_turns()
        self._note_change()

    def _stream(self, job: Job) -> bool:
        """Draws steps until the reader falls behind. Returns whether the stream has ended."""
        assert job.request is not None
        if job.steps is None:  # a rerun skips the steps that the batch has sent
            steps = decoded_steps(job.model, job.batch, job.request)
            job.steps = itertools.islice(steps, job.receiver.sent, None)
        while True:
            with self._lock:
                if job.receiver.is_full and job.id in self._jobs:
                    self._paused.add(job)
                    self._leave_turn(job)
                    return False
            if (step := next(job.steps, None)) is None:
                return True
            later: Callbacks = {}
            job.receiver.put(step, later)
            run_later(later)

    def _stop_if_ended(self, job: Job) -> None:
        if job.id not in self._jobs:
            raise concurrent.futures.CancelledError

    def _after_step(self, job: Job) -> None:
        self._stop_if_ended(job)
        with self._lock:
            now, metrics = time.monotonic(), self._metrics
            metrics.steps += 1
            metrics.stepped_rows += job.rows
            if job.last_draw is not None:
                metrics.between_tokens.observe(now - job.last_draw)
            elif not job.is_rerun:
                metrics.first_token.observe(now - job.submitted)
            job.last_draw = now


def _outcome(error: BaseException | None) -> str:
    if error is None:
        return "completed"
    if isinstance(error, concurrent.futures.CancelledError):
        return "cancelled"
    return "timed_out" if isinstance(error, TimeoutError) else "failed"


@atexit.register
def _cancel_at_exit() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.close(cancel=True)


os.register_at_fork(after_in_child=_dispatchers.clear)
