"""What a batcher has done, in the shapes that monitoring systems take."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

# In seconds: 1, 2.5 and 5 times each power of ten from 10 microseconds to 10 seconds.
BOUNDS = tuple(float(f"{digits}e{power}") for power in range(-5, 2) for digits in (1, 2.5, 5))
OUTCOMES = ("completed", "cancelled", "timed_out", "failed", "rejected")


class Histogram:
    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(BOUNDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(BOUNDS, seconds)] += 1
        self._sum += seconds

    def add(self, counts: Sequence[int], total: float) -> None:
        self._counts = [mine + other for mine, other in zip(self._counts, counts)]
        self._sum += total

    def as_dict(self) -> dict[str, Any]:
        buckets = dict(zip((*BOUNDS, math.inf), itertools.accumulate(self._counts)))
        return {"buckets": buckets, "count": buckets[math.inf], "sum": self._sum}


class Metrics:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.queue_depth = self.batch_size = self.steps = self.stepped_rows = 0
        self.queue_time, self.first_token, self.between_tokens = Histogram(), Histogram(), Histogram()

    def add_native(self, fields: tuple[Any, ...]) -> None:
        """From `_native.Batcher.metrics`."""
        waiting, running_rows, steps, stepped_rows, histograms = fields
        self.queue_depth += waiting
        self.batch_size += running_rows
        self.steps += steps
        self.stepped_rows += stepped_rows
        for mine, other in zip((self.queue_time, self.first_token, self.between_tokens), histograms):
            mine.add(*other)

    def as_dict(self) -> dict[str, Any]:
        return {
            "requests": {outcome: self.outcomes[outcome] for outcome in OUTCOMES},
            "queue_depth": self.queue_depth,
            "batch_size": self.batch_size,
            "mean_batch_size": self.stepped_rows / max(self.steps, 1),
            "queue_seconds": self.queue_time.as_dict(),
            "first_token_seconds": self.first_token.as_dict(),
            "between_tokens_seconds": self.between_tokens.as_dict(),
        }
