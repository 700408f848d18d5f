"""What a run found. These fields are the JSON's; None is what was not measured or does not apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, TypeVar

from ._job import OURS


@dataclass
class Check:
    passed: bool
    token_agreement: float | None = None
    tokens: int | None = None
    relative_error: float | None = None


@dataclass
class Timing:
    request_ms: float
    request_p99_ms: float | None
    first_token_ms: float | None
    token_p50_ms: float | None
    token_p99_ms: float | None
    fused_step_ms: float | None
    tokens_per_second: float
    requests_timed: int
    tokens_timed: int

    @property
    def tail(self) -> tuple[float, float | None]:
        """p50 and p99 of a token, or of a request where there are no tokens."""
        if self.token_p50_ms is None:
            return self.request_ms, self.request_p99_ms
        return self.token_p50_ms, self.token_p99_ms


@dataclass
class Memory:
    peak_mb: float
    requests_mb: float | None
    gpu_peak_mb: float | None


@dataclass
class Shares:
    flop_share: float
    flops_per_request: int
    limit_gflop_per_second: float
    bandwidth_share: float | None
    working_set_bytes: int
    limit_gb_per_second: float | None


@dataclass
class Setup:
    engine: str
    precision: str
    device: str
    threads: int | None
    error: str | None = None

    @property
    def label(self) -> str:
        extras = [word for word in (self.precision, self.device) if word not in ("float32", "cpu")]
        return " ".join([self.engine, *extras])


@dataclass
class Result(Setup):
    check: Check | None = None
    timing: Timing | None = None
    busy_timing: Timing | None = None
    memory: Memory | None = None
    shares: Shares | None = None

    @property
    def request_ms(self) -> float:
        assert self.timing is not None
        return self.timing.request_ms


@dataclass
class Speedup:
    engine: str
    over: str
    times: float


Timed = TypeVar("Timed", bound=Setup)


def _fastest(results: Sequence[Timed], time_of: Callable[[Timed], float]) -> list[Timed]:
    """Each engine at its best thread count."""
    best: dict[str, Timed] = {}
    for result in results:
        if time_of(result) <= time_of(best.get(result.label, result)):
            best[result.label] = result
    return list(best.values())


def speedups_of(results: Sequence[Timed], time_of: Callable[[Timed], float]) -> list[Speedup]:
    """Ours against the fastest peer on its device: at its own precision if one ran, else in float32."""
    fastest, speedups = _fastest(results, time_of), []
    for ours in (result for result in fastest if result.engine == OURS):
        peers = [peer for peer in fastest if peer.engine != OURS and peer.device == ours.device]
        alike = [peer for peer in peers if peer.precision == ours.precision]
        if rivals := alike or [peer for peer in peers if peer.precision == "float32"] or peers:
            rival = min(rivals, key=time_of)
            speedups.append(Speedup(ours.label, rival.label, time_of(rival) / time_of(ours)))
    return speedups


@dataclass
class Workload:
    model: str
    rows: int
    length: int
    new_tokens: int
    sampling: dict[str, Any]

    @property
    def size(self) -> str:
        parts = [f"{self.rows} row{'s' * (self.rows != 1)}"]
        parts += [f"length {self.length}"] * bool(self.length)
        return ", ".join(parts + [f"{self.new_tokens} new tokens"] * bool(self.new_tokens))


@dataclass
class Case(Workload):
    ten_times: str | None
    results: list[Result] = field(default_factory=list)
    speedups: list[Speedup] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def fastest(self) -> list[Result]:
        return _fastest([result for result in self.results if result.timing], attrgetter("request_ms"))

    def compare(self) -> None:
        self.speedups = speedups_of(self.fastest(), attrgetter("request_ms"))


@dataclass
class StreamResult(Setup):
    relative_error: float | None = None
    p50_us: float = 0.0
    p99_us: float = 0.0
    p999_us: float | None = None
    frames_per_second: float = 0.0


@dataclass
class StreamCase:
    model: str
    streams: int
    frames: int  # for each stream, in one call
    results: list[StreamResult] = field(default_factory=list)
    speedups: list[Speedup] = field(default_factory=list)

    @property
    def title(self) -> str:
        streams, frames = "s" * (self.streams != 1), "s" * (self.frames != 1)
        return f"{self.model}: {self.streams} stream{streams}, {self.frames} frame{frames} a call"


@dataclass
class LoadPoint:
    rate: float  # requests sent a second
    answered_per_second: float
    p50_ms: float  # infinite where it falls on a request that was refused
    p99_ms: float
    requests: int
    refused: int


@dataclass
class LoadCase(Workload):
    precision: str
    device: str
    threads: int | None
    max_rows: int
    alone_ms: float = 0.0
    capacity: float = 0.0  # requests a second
    target_p99_ms: float = 0.0
    highest_rate: float | None = None
    points: list[LoadPoint] = field(default_factory=list)
    error: str | None = None

    @property
    def title(self) -> str:
        place = self.device if self.threads is None else f"{self.threads} thread{'s' * (self.threads != 1)}"
        return f"{self.model} ({self.precision}, {place})"


@dataclass
class Report:
    command: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    cases: list[Case] = field(default_factory=list)
    loads: list[LoadCase] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    streams: list[StreamCase] = field(default_factory=list)

    def growths(self) -> list[tuple[Case, Case, Result, Result]]:
        """For each engine in each enlarged case: the base case, that case, and its result in both."""
        found, base = [], None
        for case in self.cases:
            base = case if base is None or case.ten_times is None else base
            before = {(result.label, result.threads): result for result in base.results if result.timing}
            for result in case.results if case.ten_times else ():
                if result.timing and (result.label, result.threads) in before:
                    found.append((base, case, before[result.label, result.threads], result))
        return found
