"""A report as a picture: a panel for each case. A bare `Figure` needs no display."""

from __future__ import annotations

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from ._job import OURS
from ._results import Case, LoadCase, Report, Result
from ._table import figure, load_verdict, machine

_OUR_COLOURS = {
    "float32": "#1565c0",
    "bfloat16": "#42a5f5",
    "bfloat16_dot": "#5c6bc0",
    "float16": "#42a5f5",
    "int8": "#00897b",
}
_PEER_COLOUR, _FAINT = "#b0b7bf", "#555555"


def _bar_text(result: Result, case: Case) -> str:
    against = [f"  ({each.times:.1f}x the speed)" for each in case.speedups if each.engine == result.label]
    return f"{figure(result.request_ms)} ms{''.join(against)}"


def _panel(axes: Axes, case: Case, most_bars: int) -> None:
    results = case.fastest()
    axes.set_title(case.model.rpartition("/")[2], loc="left", fontweight="bold", pad=16)
    axes.annotate(case.size, (0, 1), (0, 4), "axes fraction", "offset points", fontsize=8.5, color=_FAINT)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0, labelsize=9, labelbottom=False)
    times = [result.request_ms for result in results]
    colours = [_OUR_COLOURS[r.precision] if r.engine == OURS else _PEER_COLOUR for r in results]
    axes.barh(range(len(results)), times, height=0.7, color=colours)
    axes.set_yticks(range(len(results)), [r.label + f" ({r.threads})" * bool(r.threads) for r in results])
    axes.set_ylim(most_bars - 0.5, -0.5)
    if not results:
        axes.text(0.05, 0.5, "nothing could be timed", transform=axes.transAxes, color=_FAINT)
        return
    texts = [_bar_text(result, case) for result in results]
    # Each bar leaves room for its text, at about a fiftieth of the panel a character.
    axes.set_xlim(0, max(time / max(0.97 - len(text) / 50, 0.1) for time, text in zip(times, texts)))
    for place, (result, text) in enumerate(zip(results, texts)):
        weight = "bold" if result.engine == OURS else "normal"
        axes.annotate(
            text,
            (result.request_ms, place),
            (4, 0),
            textcoords="offset points",
            va="center",
            size=8.5,
            weight=weight,
        )


def _load_panel(axes: Axes, case: LoadCase) -> None:
    axes.set_title(case.title.rpartition("/")[2], loc="left", fontweight="bold", pad=16)
    remark = "it could not be measured" if case.error else load_verdict(case)
    axes.annotate(remark, (0, 1), (0, 4), "axes fraction", "offset points", fontsize=8.5, color=_FAINT)
    axes.spines[["top", "right"]].set_visible(False)
    if case.error:
        return
    rates = [point.rate for point in case.points]
    axes.plot(
        rates, [point.p99_ms for point in case.points], "o-", color=_OUR_COLOURS["float32"], label="p99"
    )
    axes.plot(rates, [point.p50_ms for point in case.points], "s-", color=_PEER_COLOUR, label="p50")
    axes.axhline(case.target_p99_ms, color=_FAINT, linestyle="--", linewidth=1, label="target for p99")
    if case.highest_rate:
        axes.axvline(case.highest_rate, color=_FAINT, linestyle=":", linewidth=1, label="highest rate")
    axes.set(
        xlabel="Requests sent a second", ylabel="Latency (ms)", yscale="log", xlim=(0, 1.04 * max(rates))
    )
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False, fontsize=8.5)


def _draw_loads(report: Report) -> Figure:
    columns = min(len(report.loads), 2)
    lines = math.ceil(len(report.loads) / columns)
    picture = Figure(figsize=(max(5.6 * columns, 7), 1 + 3.4 * lines), layout="constrained")
    picture.suptitle("Latency under load (lower is better)", fontweight="bold")
    picture.supxlabel(machine(report), fontsize=8.5, color=_FAINT)
    for place, case in enumerate(report.loads, 1):
        _load_panel(picture.add_subplot(lines, columns, place), case)
    return picture


def draw(report: Report) -> Figure:
    if report.loads:
        return _draw_loads(report)
    cases = report.cases
    columns = min(len(cases), 2)
    lines, most_bars = math.ceil(len(cases) / columns), max(1, *(len(case.fastest()) for case in cases))
    picture = Figure(
        figsize=(max(5.6 * columns, 7), 1 + lines * (0.85 + 0.27 * most_bars)),
        layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.12),
    )
    has_peer_int8 = any(r.label == "onnxruntime int8" for case in cases for r in case.fastest())
    picture.suptitle("Time for a whole request (shorter is better)", fontweight="bold")
    picture.supxlabel(
        f"{machine(report)}\n"
        "Medians, at each engine's best thread count (in brackets). Each panel has its own scale.\n"
        "Speeds are against the fastest peer, of the same precision where one ran."
        + "\nONNX Runtime's int8 form leaves its GRU operator in float32."
        * has_peer_int8,
        fontsize=8.5,
        color=_FAINT,
    )
    for place, case in enumerate(cases, 1):
        _panel(picture.add_subplot(lines, columns, place), case, most_bars)
    return picture
