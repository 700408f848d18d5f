"""Sends requests to a `Batcher` at set times, whether or not earlier ones have finished."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import queue
import threading
import time
from collections.abc import Callable

import numpy as np

from ._results import LoadPoint

Submit = Callable[[int], "concurrent.futures.Future[object]"]  # sends the request with this number


def _percentile_ms(seconds: np.ndarray, percent: int) -> float:
    """Infinite if it falls on a request that was refused."""
    return float(np.percentile(seconds, percent, method="inverted_cdf")) * 1e3


def at_rate(submit: Submit, rate: float, count: int) -> LoadPoint:
    """Arrivals are random and independent. Latency counts from when a request was due.

    So a sender that falls behind adds to the latency, and cannot hide a stall.
    """
    gaps = np.random.default_rng(0).exponential(size=count)
    due = (time.perf_counter() + gaps.cumsum() * count / gaps.sum() / rate).tolist()
    ends, errors, answered = [math.inf] * count, [], threading.Semaphore(0)

    def note(number: int, future: concurrent.futures.Future[object]) -> None:
        ends[number] = time.perf_counter()
        if error := future.exception():
            errors.append(error)
        answered.release()

    accepted = 0
    for number in range(count):
        if (early := due[number] - time.perf_counter()) > 0:
            time.sleep(early)
        try:
            submit(number).add_done_callback(functools.partial(note, number))
        except queue.Full:
            continue
        accepted += 1
    for _ in range(accepted):
        answered.acquire()
    if errors:
        raise errors[0]
    latencies = np.subtract(ends, due)
    last = max(end for end in ends if end < math.inf)
    return LoadPoint(
        rate=rate,
        answered_per_second=accepted / (max(last, due[-1]) - due[-1] + count / rate),
        p50_ms=_percentile_ms(latencies, 50),
        p99_ms=_percentile_ms(latencies, 99),
        requests=count,
        refused=count - accepted,
    )


def closed_loop(submit: Submit, clients: int, seconds: float) -> float:
    """Requests a second, where each client sends its next request as soon as it has an answer."""
    answers: queue.SimpleQueue[concurrent.futures.Future[object]] = queue.SimpleQueue()
    begin, sent, answered = time.perf_counter(), 0, 0
    while True:
        while sent - answered < clients and (sent < 2 * clients or time.perf_counter() < begin + seconds):
            submit(sent).add_done_callback(answers.put)
            sent += 1
        if answered == sent:
            return answered / (time.perf_counter() - begin)
        answers.get().result()
        answered += 1
