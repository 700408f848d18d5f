"""A report as text, for a terminal of 80 columns."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator, Sequence

from ._results import Case, Check, LoadCase, Report, Result, Speedup, StreamCase

_WIDTH = 80
_KEY = (
    "Times are in ms. first: to the first streamed token. p50, p99: between streamed tokens. request: "
    "median of a whole call. MB: peak of a fresh process, at the most threads. BW, FLOP: share of this "
    "machine's measured limits. check: against PyTorch; for reduced precision, the "
    "tokens that agree or the relative error."
)
_LOAD_KEY = (
    "Times are in ms, from when a request was due to its whole answer. Requests arrive at random, whether or "
    "not earlier ones have finished. refused: the queue was full."
)
_STREAM_KEY = (
    "Times are in microseconds, for one call from Python. error: relative, against the whole-sequence model "
    "for a built-in shape, and otherwise against the PyTorch backend."
)


def figure(value: float | None) -> str:
    """Three significant digits, or as many as three decimals show."""
    if value is None:
        return "-"
    if value >= 1e5:
        return f"{figure(value / 1e6)}M" if value >= 999_500 else f"{value / 1e3:.0f}k"
    return f"{value:.{min(max(2 - math.floor(math.log10(value)), 0), 3) if value > 0 else 0}f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _ratio(value: float | None, base: float | None) -> str:
    return f"{value / base:.1f}x" if value is not None and base else "-"


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent + "  " * bool(indent))


def _grid(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= _WIDTH else " "
    return [
        gap.join(cell.ljust(n) if k < left else cell.rjust(n) for k, (cell, n) in enumerate(zip(row, widths)))
        for row in rows
    ]


def machine(report: Report) -> str:
    hardware = report.hardware
    parts = [hardware["processor"], f"{hardware['usable_cores']} cores", hardware["instruction_set"]]
    return ", ".join(filter(None, parts + hardware["gpus"]))


def _header(report: Report) -> Iterator[str]:
    hardware = report.hardware
    caches = [f"{name} {kib / 1024:g} MiB" for name, kib in hardware["caches_kib"].items() if name != "L1"]
    yield from _wrapped(
        ", ".join([machine(report), *caches, f"{hardware['memory_gib']} GiB", hardware["system"]])
    )
    yield from _wrapped(", ".join(f"{name} {version}" for name, version in report.versions.items()))


def _verdict(check: Check | None, precision: str) -> str:
    if check is None or precision == "float32":
        return "ok"
    return _percent(check.token_agreement) if check.relative_error is None else f"{check.relative_error:.0e}"


def _row(result: Result) -> list[str]:
    timing, shares = result.timing, result.shares
    assert timing is not None
    times = (timing.first_token_ms, timing.token_p50_ms, timing.token_p99_ms, timing.request_ms)
    return [
        result.label,
        str(result.threads or "-"),
        *map(figure, (*times, timing.tokens_per_second)),
        f"{result.memory.peak_mb:.0f}" if result.memory else "-",
        _percent(shares.bandwidth_share if shares else None),
        _percent(shares.flop_share if shares else None),
        _verdict(result.check, result.precision),
    ]


def _tails(case: Case) -> Iterator[str]:
    rows = [["tails", "thr", "idle p50", "p99/p50", "busy p50", "p99/p50", "busy/idle request"]]
    for result in case.results:
        if result.timing and result.busy_timing:
            tails = (result.timing.tail, result.busy_timing.tail)
            cells = [cell for p50, p99 in tails for cell in (figure(p50), _ratio(p99, p50))]
            slowdown = _ratio(result.busy_timing.request_ms, result.request_ms)
            rows.append([result.label, str(result.threads or "-"), *cells, slowdown])
    if len(rows) > 1:
        yield from ["", *_grid(rows)]


def _speedup(speedup: Speedup) -> str:
    return f"{speedup.engine} runs at {speedup.times:.2f}x the speed of {speedup.over}"


def _case(case: Case) -> Iterator[str]:
    settings = ", ".join(f"{key} {value}" for key, value in case.sampling.items()) or "greedy"
    yield from _wrapped(f"{case.model}: {case.size}" + f"; {settings}" * bool(case.new_tokens))
    if rows := [_row(result) for result in case.results if result.timing]:
        titles = ["engine", "thr", "first", "p50", "p99", "request", "tok/s", "MB", "BW", "FLOP", "check"]
        yield from _grid([titles, *rows])
    remarks = [*map(_speedup, case.speedups)]
    for result in case.results:
        if result.memory and result.memory.gpu_peak_mb:
            remarks.append(f"{result.label}: {result.memory.gpu_peak_mb:.0f} MB at the peak on the GPU")
        remarks += [f"{result.label}: {result.error}"] * bool(result.error)
    for remark in dict.fromkeys(remarks + case.notes):
        yield from _wrapped(remark, "  ")
    yield from _tails(case)


def _scaling(report: Report) -> Iterator[str]:
    tables: dict[str, list[list[str]]] = {}
    for base, case, before, after in report.growths():
        old, new = (result.memory.requests_mb if result.memory else None for result in (before, after))
        tables.setdefault(f"{base.model}: {base.size}", []).append(
            [
                str(case.ten_times),
                after.label,
                str(after.threads or "-"),
                *map(figure, (before.request_ms, after.request_ms)),
                _ratio(after.request_ms, before.request_ms),
                *("-" if size is None else f"{size:.1f}" for size in (old, new)),
                _ratio(new, old),
            ]
        )
    for title, rows in tables.items():
        yield from ["", *_wrapped(f"Scaling from {title} (MB: what requests add to the loaded model)")]
        yield from _grid(
            [["10 times", "engine", "thr", "ms", "to", "growth", "MB", "to", "growth"], *rows], left=2
        )


def load_verdict(case: LoadCase) -> str:
    target = f"a p99 of {figure(case.target_p99_ms)} ms"
    if case.highest_rate is None:
        return f"no rate that was tried meets {target}"
    return f"up to {figure(case.highest_rate)} requests a second meet {target}"


def _load(case: LoadCase) -> Iterator[str]:
    yield from _wrapped(f"{case.title}: {case.size}; batches of up to {case.max_rows} rows")
    if case.error:
        yield from _wrapped(case.error, "  ")
        return
    rows = [["sent/s", "answered/s", "p50", "p99", "requests", "refused"]]
    for point in case.points:
        times = ("refused" if math.isinf(ms) else figure(ms) for ms in (point.p50_ms, point.p99_ms))
        rates = map(figure, (point.rate, point.answered_per_second))
        rows.append([*rates, *times, str(point.requests), str(point.refused)])
    yield from _grid(rows, left=0)
    limits = (
        f"a lone request takes {figure(case.alone_ms)} ms; the capacity is {figure(case.capacity)} a second"
    )
    for remark in (limits, load_verdict(case)):
        yield from _wrapped(remark, "  ")


def _stream(case: StreamCase) -> Iterator[str]:
    yield from _wrapped(case.title)
    rows = [["engine", "thr", "p50", "p99", "p99.9", "frames/s", "error"]]
    for result in (result for result in case.results if not result.error):
        figures = map(figure, (result.p50_us, result.p99_us, result.p999_us, result.frames_per_second))
        rows.append([result.label, str(result.threads or "-"), *figures, f"{result.relative_error:.0e}"])
    yield from _grid(rows)
    failures = (f"{result.label}: {result.error}" for result in case.results if result.error)
    for remark in dict.fromkeys([*map(_speedup, case.speedups), *failures]):
        yield from _wrapped(remark, "  ")


def render(report: Report) -> str:
    lines = list(_header(report))
    for case in report.cases:
        lines += ["", *_case(case)]
    for load in report.loads:
        lines += ["", *_load(load)]
    for stream in report.streams:
        lines += ["", *_stream(stream)]
    key = _LOAD_KEY if report.loads else _STREAM_KEY if report.streams else _KEY
    lines += [*_scaling(report), "", *_wrapped(key)]
    return "\n".join(lines + [line for note in report.notes for line in _wrapped(f"Not run: {note}.")])
