"""One request to a batcher: how to run it, and how its caller hears of it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._backends import native
from .._backends.interface import Batch, Decoded, Request
from .._runtime import CompiledModel, decoding, forward
from .._runtime.requests import Call

STREAM_WINDOW = 256  # the most steps that a stream runs ahead of its reader
# What to do in each event loop. One wake-up of a loop serves all the results that a step has for it.
Callbacks = dict[asyncio.AbstractEventLoop, list[Callable[[], None]]]


@dataclass(eq=False, slots=True)
class Job:
    model: CompiledModel
    batch: Batch
    device: Any
    call: Call | None  # None for a forward pass
    # A ThreadFuture, a LoopFuture or a stream's Mailbox. Its `end` is called once, on any thread.
    receiver: Any = None
    is_stream: bool = False
    id: int = -1
    submitted: float = 0.0
    is_native: bool = False  # in the shared batch, rather than taking turns
    # Where it takes turns:
    is_rerun: bool = False  # it has been in the shared batch
    last_draw: float | None = None
    steps: Iterator[Decoded] | None = None

    @property
    def request(self) -> Request | None:
        return self.call.request if self.call else None

    @property
    def rows(self) -> int:
        search = self.call and self.call.request.search
        return len(self.batch) * (search.beams if search else 1)

    def run(self) -> Any:
        """The whole request, by itself."""
        if self.call is None:
            return forward.forward(self.model, self.batch, self.device)
        return decoding.generate(self.model, self.call)

    def result_of(self, fields: Any) -> Any:
        """The same, from what the shared batch gave."""
        if self.call is None:
            return forward.assembled(self.model, self.batch, fields, self.device)
        if self.call.request.search:
            return decoding.ranked_generation(self.model, self.call, native.hypotheses_from(fields))
        return decoding.generation(self.model, self.call, native.decoded_from(fields))


def run_later(later: Callbacks) -> None:
    def run_all(callbacks: list[Callable[[], None]]) -> None:
        for callback in callbacks:
            callback()

    for loop, callbacks in later.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(run_all, callbacks)


class ThreadFuture(concurrent.futures.Future[Any]):
    """It stays pending while its job runs, since a running future could not be cancelled."""

    stop_job: Callable[[], object]

    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled and self._process == os.getpid():
            self.stop_job()
        return is_cancelled

    def result(self, timeout: float | None = None) -> Any:
        self._require_own_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._require_own_process()
        return super().exception(timeout)

    def _require_own_process(self) -> None:
        if self._process != os.getpid() and not self.done():
            raise RuntimeError("this request was submitted before a fork, and runs only in the parent")

    def end(self, result: Any, error: BaseException | None, later: Callbacks) -> None:
        if isinstance(error, concurrent.futures.CancelledError):
            super().cancel()
        try:
            if error is None:
                self.set_result(result)
            else:
                self.set_exception(error)
        except concurrent.futures.InvalidStateError:
            self.set_running_or_notify_cancel()  # without this, `concurrent.futures.wait` goes on waiting
        except SystemExit:  # from a callback; it would end the thread that delivers all results
            pass


class LoopFuture:
    def __init__(self) -> None:
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def end(self, result: Any, error: BaseException | None, later: Callbacks) -> None:
        future = self.future

        def settle() -> None:
            if future.done():
                return
            if error is None:
                future.set_result(result)
            elif isinstance(error, concurrent.futures.CancelledError):
                future.cancel()
            elif isinstance(error, StopIteration):  # which asyncio's futures refuse
                future.set_exception(RuntimeError(f"the request raised {error!r}"))
            else:
                future.set_exception(error)

        later.setdefault(future.get_loop(), []).append(settle)


class Mailbox:
    """The steps of a stream that have not been read, and then how it ended."""

    def __init__(self) -> None:
        self.steps: deque[Decoded] = deque()
        self.sent, self.granted = 0, STREAM_WINDOW
        self.has_ended = False
        self.error: BaseException | None = None
        self.waiter: LoopFuture | None = None

    @property
    def is_full(self) -> bool:
        return self.sent >= self.granted

    def put(self, step: Decoded, later: Callbacks) -> None:
        self.steps.append(step)
        self.sent += 1
        self._wake(later)

    def end(self, result: Any, error: BaseException | None, later: Callbacks) -> None:
        self.error, self.has_ended = error, True
        self._wake(later)

    def _wake(self, later: Callbacks) -> None:
        if waiter := self.waiter:
            waiter.end(None, None, later)

    async def wait(self) -> None:
        """Until there is a step to read, or the stream has ended."""
        if self.waiter is not None:
            raise RuntimeError("another task is already reading this stream")
        try:
            while not self.steps and not self.has_ended:
                self.waiter = LoopFuture()
                if not self.steps and not self.has_ended:  # else they came before the waiter could be seen
                    await self.waiter.future
        finally:
            self.waiter = None
