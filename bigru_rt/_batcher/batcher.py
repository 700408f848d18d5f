"""Many clients, one engine."""

from __future__ import annotations

import asyncio
import concurrent.futures
import copy
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from .._backends.interface import Decoded
from .._checks import count, number
from .._runtime.arrays import like
from .._runtime.decoding import TextPieces
from .._runtime.forward import Forward
from .._runtime.requests import parse_keywords, parse_stream
from .._runtime.results import Generation
from .._runtime.runtime import Runtime
from .dispatcher import Dispatcher
from .jobs import STREAM_WINDOW, Job, LoopFuture, Mailbox, ThreadFuture
from .metrics import Metrics

T = TypeVar("T")
_STEPS_A_TURN = 8  # a reader that the engine outruns never has to wait, and would starve other tasks
_open: weakref.WeakSet[Batcher] = weakref.WeakSet()


class Batcher:
    """Runs the requests of any number of threads and tasks together, each with its own settings.

    At most `max_rows` rows run at once, and `max_waiting` requests wait. A `timeout` counts from the call.
    """

    def __init__(self, runtime: Runtime | Forward, max_rows: int = 64, max_waiting: int = 1024) -> None:
        if not isinstance(runtime, (Runtime, Forward)):
            raise TypeError(f"a Batcher takes a Runtime or a Forward, not {type(runtime).__name__}")
        self._compiled, self._decodes = runtime, isinstance(runtime, Runtime)
        self._max_rows, self._max_waiting = count("max_rows", max_rows), count("max_waiting", max_waiting, 0)
        self._is_closed = False
        self._dispatchers: list[Dispatcher] = []  # the last is current; earlier ones finish their jobs
        self._reset()
        weakref.finalize(self, _close_all, self._dispatchers).atexit = False
        _open.add(self)

    def _reset(self) -> None:
        """Also in a forked child, which has none of the threads and starts its own."""
        self._lock, self._metrics = threading.RLock(), Metrics()
        self._dispatchers.clear()

    def submit(
        self, *inputs: Any, timeout: float | None = None, **settings: Any
    ) -> concurrent.futures.Future[Any]:
        """The future of `runtime.generate(*inputs, **settings)`, or of `forward(*inputs)`.

        Its `cancel()` also stops a request that is running. Raises `queue.Full` if it cannot wait.
        """
        future = ThreadFuture()
        dispatcher, job = self._submit(future, "submit", inputs, timeout, settings)
        future.stop_job = functools.partial(dispatcher.cancel, job.id)
        return future

    async def generate(self, *inputs: Any, timeout: float | None = None, **settings: Any) -> Generation:
        """`Runtime.generate`. Cancelling the task stops the request."""
        return await self._awaited("generate", inputs, timeout, settings)

    async def forward(self, *inputs: Any, timeout: float | None = None) -> Any:
        """What the `Forward` returns."""
        return await self._awaited("forward", inputs, timeout, {})

    def stream(self, *inputs: Any, timeout: float | None = None, **settings: Any) -> Stream[Any]:
        """`Runtime.stream`, for `async for`. Closing or dropping it stops the request."""
        dispatcher, job = self._submit(Mailbox(), "stream", inputs, timeout, settings)
        return Stream(dispatcher, job, lambda step: like(step.tokens[:, 0], job.device), lambda: None)

    def stream_text(self, *inputs: Any, timeout: float | None = None, **settings: Any) -> Stream[list[str]]:
        """`Runtime.stream_text`, in the same way."""
        tokenizer = self._compiled._model.tokenizer_for("stream_text()")
        dispatcher, job = self._submit(Mailbox(), "stream_text", inputs, timeout, settings)
        assert job.call is not None
        texts = TextPieces(tokenizer, job.call)
        return Stream(dispatcher, job, texts.add, texts.rest)

    def metrics(self) -> dict[str, Any]:
        """Counts by outcome, the queue's depth, the batch's size, and histograms of times."""
        with self._lock:
            metrics = copy.deepcopy(self._metrics)
            for dispatcher in self._dispatchers:
                dispatcher.add_metrics(metrics)
        return metrics.as_dict()

    def close(self, cancel: bool = False) -> None:
        """Takes no more requests, and waits for those that it has, or cancels them.

        A stream whose reader has fallen behind is not waited for, and can still be read to its end.
        """
        if sys.is_finalizing():  # as in `Dispatcher.cancel`
            return
        with self._lock:
            self._is_closed = True
        _close_all(self._dispatchers, cancel)
        try:
            for dispatcher in self._dispatchers:
                dispatcher.join()
        except KeyboardInterrupt:
            _close_all(self._dispatchers, cancel=True)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    async def _awaited(self, method: str, inputs: tuple[Any, ...], timeout: Any, settings: Any) -> Any:
        receiver = LoopFuture()
        dispatcher, job = self._submit(receiver, method, inputs, timeout, settings)
        try:
            return await receiver.future
        except (asyncio.CancelledError, GeneratorExit):
            dispatcher.cancel(job.id)
            raise

    def _submit(
        self, receiver: Any, method: str, inputs: tuple[Any, ...], timeout: Any, settings: Any
    ) -> tuple[Dispatcher, Job]:
        try:
            if timeout is not None:
                timeout = number("timeout", timeout, False, lambda x: x >= 0, "0 or more")
            job = self._job(method, inputs, settings)
        except (TypeError, ValueError):
            with self._lock:
                self._metrics.outcomes["failed"] += 1
            raise
        job.receiver = receiver
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the batcher is closed")
            dispatcher = self._dispatcher_for(job)
            dispatcher.submit(job, timeout)
        return dispatcher, job

    def _job(self, method: str, inputs: tuple[Any, ...], settings: Any) -> Job:
        """It has its own copy of the inputs, since the caller may go on to change them."""
        model = self._compiled._model
        if method != "submit" and self._decodes == (method == "forward"):
            kind, instead = ("Runtime", "generate") if self._decodes else ("Forward", "forward")
            raise TypeError(f"this batcher has a {kind}, so use {instead}() rather than {method}()")
        if not self._decodes:
            seed = settings.pop("seed", None)
            if settings:
                raise TypeError(f"a Forward takes no setting but seed, and was given {min(settings)!r}")
            batch, device = model.read(inputs)
            return Job(model, model.seeded(batch.copy(), seed), device, None)
        prompt = settings.pop("prompt", None)
        if method.startswith("stream"):
            call = parse_stream(model, inputs, prompt, settings, method)
            return Job(model, call.batch, call.device, call, is_stream=True)
        call = parse_keywords(model, inputs, prompt, settings)
        call.batch = call.batch.copy()
        if call.samples > 1:
            call = call.one_row_a_sample()
        return Job(model, call.batch, call.device, call)

    def _dispatcher_for(self, job: Job) -> Dispatcher:
        """A new one once the model has been refreshed or moved."""
        if self._dispatchers:
            current = self._dispatchers[-1]
            if current.model is job.model and current.placement is job.model.engine.placement:
                return current
            current.close(cancel=False)
        fresh = Dispatcher(job.model, self._max_rows, self._max_waiting, self._metrics, self._lock)
        self._dispatchers[:] = [*filter(Dispatcher.is_alive, self._dispatchers), fresh]
        return fresh


class Stream(Generic[T]):
    """The steps of one request. It runs a bounded number of them ahead of its reader."""

    def __init__(
        self, dispatcher: Dispatcher, job: Job, read: Callable[[Decoded], T], rest: Callable[[], T | None]
    ) -> None:
        self._dispatcher, self._job, self._read, self._rest = dispatcher, job, read, rest
        self._steps_read, self._is_closed, self._process = 0, False, os.getpid()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._process != os.getpid():
            raise RuntimeError("this stream began before a fork, and runs only in the parent")
        mailbox: Mailbox = self._job.receiver
        try:
            if self._steps_read % _STEPS_A_TURN == _STEPS_A_TURN - 1:
                await asyncio.sleep(0)
            await mailbox.wait()
        except asyncio.CancelledError:
            self._close()
            raise
        if self._is_closed:
            raise StopAsyncIteration
        if mailbox.steps:
            self._steps_read += 1
            if self._steps_read % (STREAM_WINDOW // 4) == 0:
                self._dispatcher.grant(self._job, STREAM_WINDOW // 4)
            return self._read(mailbox.steps.popleft())
        self._is_closed = True
        if isinstance(mailbox.error, concurrent.futures.CancelledError):
            raise asyncio.CancelledError
        if mailbox.error is not None:
            raise mailbox.error
        if (rest := self._rest()) is None:
            raise StopAsyncIteration
        return rest

    async def aclose(self) -> None:
        self._close()

    def _close(self) -> None:
        self._is_closed = True
        if self._process == os.getpid():
            self._dispatcher.cancel(self._job.id)

    __del__ = _close


def _close_all(dispatchers: list[Dispatcher], cancel: bool = False) -> None:
    for dispatcher in list(dispatchers):
        dispatcher.close(cancel)


def _reset_in_child() -> None:
    for batcher in _open:
        batcher._reset()


os.register_at_fork(after_in_child=_reset_in_child)
