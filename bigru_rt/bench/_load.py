"""`--load`: a `Batcher`'s latency against the rate of requests, and the highest rate that meets a p99."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import Batcher
from .._nests import leaves
from ._arrivals import at_rate, closed_loop
from ._job import Job
from ._options import Options
from ._ours import OurRunner
from ._results import LoadCase, LoadPoint

_SHARES_OF_CAPACITY = (0.1, 0.3, 0.5, 0.7, 0.85, 1.0, 1.15)
_FEWEST_REQUESTS = 200  # for a p99
_HALVINGS = 3
_DEFAULT_TARGET = 10  # times a lone request's latency


def _check(batcher: Batcher, runner: OurRunner, job: Job) -> None:
    """Requests that share a batch must get what they get alone."""
    seeded = {"seed": 0} if job.new_tokens else {}
    sent = [batcher.submit(*each.inputs, **runner.settings(job, each), **seeded) for each in job.requests]
    for request, future in zip(job.requests, sent):
        together: Any = future.result()
        if job.new_tokens:
            alone = runner.model.generate(*request.inputs, **runner.settings(job, request), **seeded).tokens
            together = together.tokens
        else:
            alone = runner.model(*request.inputs)
        pairs = zip(leaves(together, "", objects=True), leaves(alone, "", objects=True), strict=True)
        if runner.model.device == "cpu" and not all(np.array_equal(a, b) for (_, a), (_, b) in pairs):
            raise ValueError("a request's result differs from the one that it gets alone")


def highest_rate(case: LoadCase, measure: Callable[[float], LoadPoint] | None) -> float | None:
    """The highest rate below the first that misses the target. `measure` narrows the gap between them."""

    def meets(point: LoadPoint) -> bool:
        # Above the capacity, a short run can end before the queue has grown long.
        return point.p99_ms <= case.target_p99_ms and not point.refused and point.rate <= case.capacity

    def bounds() -> tuple[float, float]:
        high = min((point.rate for point in case.points if not meets(point)), default=math.inf)
        return max((point.rate for point in case.points if point.rate < high), default=0.0), high

    for _ in range(_HALVINGS):
        low, high = bounds()
        if measure is None or low >= case.capacity or high == math.inf:
            break
        case.points.append(measure((low + high) / 2))
    case.points.sort(key=lambda point: point.rate)
    return bounds()[0] or None


def measure_load(
    runner: OurRunner, job: Job, case: LoadCase, options: Options, say: Callable[[str], None]
) -> None:
    requests = [(each.inputs, runner.settings(job, each)) for each in job.requests]
    with Batcher(runner.model, max_rows=options.max_rows) as batcher:

        def submit(number: int) -> Any:
            inputs, settings = requests[number % len(requests)]
            return batcher.submit(*inputs, **settings)

        def measure(rate: float) -> LoadPoint:
            say(f"{case.title}: {rate:.3g} requests a second")
            return at_rate(submit, rate, max(round(rate * options.seconds), _FEWEST_REQUESTS))

        say(f"{case.title}: checking outputs and measuring the capacity")
        _check(batcher, runner, job)
        case.alone_ms = 1e3 / closed_loop(submit, 1, options.seconds / 4)
        case.capacity = closed_loop(submit, 2 * max(options.max_rows // job.rows, 1), options.seconds)
        case.target_p99_ms = options.p99 or _DEFAULT_TARGET * case.alone_ms
        for rate in options.rate or [share * case.capacity for share in _SHARES_OF_CAPACITY]:
            case.points.append(measure(rate))
        case.highest_rate = highest_rate(case, None if options.rate else measure)
