"""Find the training loss that belongs beside a validation loss."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from ._series import Point, Series, has_timeline, interval

# A tag that counts 0, 1, 2 while the other runs this many times faster is counting epochs.
_EPOCH_RATIO = 3
_FIT_POINTS = (7, 51)  # fewest and most
_NOISY = 0.05  # scatter, as a share of the loss


class Pair(NamedTuple):
    validation: Point
    training: Point
    method: str


def on_one_counter(training: Series, validation: Series) -> bool:
    if not (has_timeline(training) and has_timeline(validation)):
        return False
    last = validation[-1]
    beside = training[index_at_time(training, last.wall_time)]
    if interval(validation) == 1 and beside.step > _EPOCH_RATIO * (last.step + 1):
        return False
    return not (interval(training) == 1 and last.step > _EPOCH_RATIO * (training[-1].step + 1))


def index_at_time(series: Series, wall_time: float) -> int:
    """The last point written by ``wall_time``, or the first point."""
    return max(bisect_right(series, wall_time, key=lambda point: point.wall_time) - 1, 0)


def latest_pair(training: Series, validation: Series) -> Pair | None:
    """The latest validation loss that has a training loss to be compared with."""
    pair = _logged_pair(training, validation)
    if pair is None:
        return None
    trend = _trend_if_noisy(training, pair.training)
    if trend is None:
        return pair
    return Pair(pair.validation, pair.training._replace(value=trend), "smoothed")


def _trend_if_noisy(training: Series, at: Point) -> float | None:
    """A line through the points around ``at``, lest one lucky batch decide the status."""
    count = int(np.clip(len(training) // 10, *_FIT_POINTS))
    if len(training) < count:
        return None
    if has_timeline(training):
        steps = np.array([point.step - at.step for point in training], dtype=float)
    else:
        steps = np.arange(len(training), dtype=float) - index_at_time(training, at.wall_time)
    nearest = np.sort(np.argsort(np.abs(steps), kind="stable")[:count])
    steps, values = steps[nearest], np.array([training[index].value for index in nearest])
    changes = np.diff(values)
    if min((changes > 0).sum(), (changes < 0).sum()) < 2 or steps[0] == steps[-1]:
        return None
    slope, level = np.polyfit(steps, values, 1)
    return float(level) if np.std(values - slope * steps) > _NOISY * abs(level) else None


def _logged_pair(training: Series, validation: Series) -> Pair | None:
    if not on_one_counter(training, validation):
        last = validation[-1]
        return Pair(last, training[index_at_time(training, last.wall_time)], "same time")

    end = training[-1]
    # A last evaluation often falls just after the last logged training step.
    reach = 1 if any(point.step == end.step for point in validation) else interval(training)
    point = next((p for p in reversed(validation) if training[0].step <= p.step < end.step + reach), None)
    if point is None:
        return None
    index = bisect_right(training, point.step, key=lambda p: p.step) - 1
    before = training[index]
    if before.step == point.step:
        return Pair(point, before, "same step")
    if before is end:
        return Pair(point, end, "nearest step")
    after = training[index + 1]
    share = (point.step - before.step) / (after.step - before.step)
    return Pair(
        point, point._replace(value=before.value + share * (after.value - before.value)), "interpolated"
    )
