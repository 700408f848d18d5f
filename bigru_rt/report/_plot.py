"""Draw the curves. A bare ``Figure`` needs no display and leaves the user's pyplot alone."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from ._alignment import index_at_time, on_one_counter
from ._analysis import best_point
from ._series import Run, Series, finite, has_timeline
from ._tags import Roles, words

_MOST_RUNS = 10  # one colour each
_MOST_PANELS = 6
_SMOOTH_FROM = 200  # points
_MARK_UP_TO = 40  # points
_LOG_SCALE_RANGE = 5
_TITLES = ("Training loss", "Validation loss", "Learning rate")
_BOOKKEEPING = {"runtime", "second", "flos", "hp"}


def draw(runs: list[tuple[Run, Roles]]) -> Figure:
    with_curves = [(run, roles) for run, roles in runs if any(roles)]
    if len(with_curves) > 1:
        return _compare(with_curves)
    return _single(*(with_curves or runs)[0])


def _single(run: Run, roles: Roles) -> Figure:
    has_loss = bool(roles.train_loss or roles.eval_loss)
    tags = [roles.learning_rate] if roles.learning_rate else []
    tags += [tag for tag, series in run.scalars.items() if tag not in roles and _worth_a_panel(tag, series)]
    tags = tags[:_MOST_PANELS]
    columns = min(len(tags), 3) if len(tags) != 4 else 2
    heights = [4.5] * has_loss + [2.4] * (math.ceil(len(tags) / columns) if tags else 0)
    figure = _figure(run.name, 10, sum(heights) or 2)
    if not heights:
        figure.text(0.5, 0.5, "No curves have been logged", ha="center")
        return figure

    grid = figure.add_gridspec(len(heights), max(columns, 1), height_ratios=heights)
    if has_loss:
        _losses(figure.add_subplot(grid[0, :]), run, roles)
    for index, tag in enumerate(tags):
        axes = figure.add_subplot(grid[has_loss + index // columns, index % columns])
        _curve(axes, _positions(run.scalars[tag]), run.scalars[tag], "C2", tag)
        _finish(axes, tag, [run.scalars[tag]])
    return figure


def _worth_a_panel(tag: str, series: Series) -> bool:
    parts = words(tag)
    counts_epochs = set(parts) <= {"train", "epoch"}
    return len(finite(series)) > 1 and not counts_epochs and not _BOOKKEEPING & set(parts)


def _losses(axes: Axes, run: Run, roles: Roles) -> None:
    training, validation = (run.scalars[tag] if tag else [] for tag in roles[:2])
    training_at, validation_at = _positions(training), _positions(validation)
    if training and validation and not on_one_counter(training, validation):
        validation_at = [training_at[index_at_time(training, point.wall_time)] for point in validation]
    if training:
        _curve(axes, training_at, training, "C0", f"training ({roles.train_loss})")
    if validation:
        _curve(axes, validation_at, validation, "C1", f"validation ({roles.eval_loss})")
    positions, series = (validation_at, validation) if validation else (training_at, training)
    _mark_best(axes, positions, series, "black")
    _finish(axes, "Loss", [training, validation], allow_log=True)
    axes.legend(loc="best")


def _compare(runs: list[tuple[Run, Roles]]) -> Figure:
    shown = runs[:_MOST_RUNS]
    title = "Runs compared" if len(runs) <= _MOST_RUNS else f"The newest {len(shown)} of {len(runs)} runs"
    panels = [part for part in range(len(_TITLES)) if any(roles[part] for _, roles in shown)]
    figure = _figure(title, 10, 3 * len(panels) + 0.25 * len(shown))
    legend = {}
    for axes, part in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels):
        drawn = []
        for index, (run, roles) in enumerate(shown):
            if tag := roles[part]:
                series = run.scalars[tag]
                legend[index] = _curve(axes, _positions(series), series, f"C{index}", run.name)
                drawn.append(series)
                if _TITLES[part] == "Validation loss":
                    _mark_best(axes, _positions(series), series, f"C{index}")
        _finish(axes, _TITLES[part], drawn, allow_log=_TITLES[part] != "Learning rate")
    figure.legend(handles=[legend[index] for index in sorted(legend)], loc="outside lower center", ncols=2)
    return figure


def _figure(title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height + 0.4), layout="constrained")
    figure.suptitle(_plain(title), fontweight="bold")
    return figure


def _positions(series: Series) -> list[int]:
    return [point.step for point in series] if has_timeline(series) else list(range(len(series)))


def _curve(axes: Axes, positions: Sequence[int], series: Series, colour: str, label: str) -> Line2D:
    values = np.array([point.value for point in series])
    known = np.isfinite(values)
    values[~known] = np.nan
    if not known.all():
        axes.axvline(
            positions[int(known.argmin())], color=colour, linestyle=":", label="first NaN or infinity"
        )
    if len(values) >= _SMOOTH_FROM:
        axes.plot(positions, values, color=colour, alpha=0.25, linewidth=0.7)
        values = _moving_average(values, len(values) // 100)
    marker = "o" if len(values) <= _MARK_UP_TO else None
    # A leading underscore would hide the label from the legend.
    label = _plain(f" {label}" if label.startswith("_") else label)
    return axes.plot(positions, values, color=colour, marker=marker, markersize=4, label=label)[0]


def _moving_average(values: np.ndarray, radius: int) -> np.ndarray:
    """Centred, and narrower at the start, where a full window would flatten the steep first drop."""
    index = np.arange(len(values))
    reach = np.minimum(index, radius)
    start, stop = index - reach, np.minimum(index + reach + 1, len(values))
    totals = np.concatenate([[0], np.nancumsum(values)])
    counts = np.concatenate([[0], np.cumsum(~np.isnan(values))])
    means = (totals[stop] - totals[start]) / np.maximum(counts[stop] - counts[start], 1)
    return np.where(np.isnan(values), np.nan, means)


def _mark_best(axes: Axes, positions: Sequence[int], series: Series, colour: str) -> None:
    if best := best_point(series):
        label = f"best: {best.value:.4g} at step {best.step}"
        axes.plot(positions[series.index(best)], best.value, "*", color=colour, markersize=13, label=label)


def _finish(axes: Axes, title: str, drawn: list[Series], *, allow_log: bool = False) -> None:
    axes.set_title(_plain(title), fontsize="medium")
    axes.set_xlabel("step" if all(map(has_timeline, drawn)) else "step or point")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    values = [point.value for series in drawn for point in finite(series)]
    if allow_log and values and 0 < _LOG_SCALE_RANGE * min(values) < max(values):
        axes.set_yscale("log")
        decades = math.log10(max(values)) - math.log10(min(values))
        ticks = (1, 1.5, 2, 3, 5, 7) if decades < 1.5 else (1, 2, 5) if decades < 3 else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=ticks))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _plain(text: str) -> str:
    """Keep matplotlib from reading a name as a formula, or choking on undecodable bytes in it."""
    return text.encode(errors="replace").decode().replace("$", r"\$")
