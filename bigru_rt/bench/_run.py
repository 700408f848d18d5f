"""The order of a run: for each case load, check, time in turns, then measure limits and memory."""

from __future__ import annotations

import contextlib
import gc
import sys
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from tqdm import tqdm

from .. import FallbackWarning
from . import _hardware, _lineup, _memory
from ._check import Checker
from ._job import Job, brief
from ._lineup import Entrant
from ._load import measure_load
from ._options import Options
from ._ours import OurRunner
from ._results import Case, LoadCase, Report, Timing
from ._shares import shares
from ._streams import StreamSubject
from ._subject import Subject
from ._timing import FEWEST_FOR_P99, Samples, busy_core, settle

_MOST_MEMORY_PROCESSES = 4
_BUSY_CORES = 0.25  # other work above this spoils the figures


class _Progress:
    """A bar on a terminal; in a log, a line for each stage."""

    def __init__(self, options: Options) -> None:
        self._logs = not options.quiet and not sys.stderr.isatty()
        self.bar = tqdm(
            total=len(options.models),
            bar_format="{n}/{total} models |{bar:12}| {elapsed} {desc}",
            disable=options.quiet or self._logs,
            leave=False,
        )

    def __call__(self, text: str) -> None:
        self.bar.set_description_str(text)
        if self._logs:
            print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _reporting(entrant: Entrant, doing: str) -> Iterator[None]:
    """One engine's failure takes it out of the case, and the others go on."""
    try:
        yield
    except Exception as error:
        entrant.result.error, entrant.runner = f"cannot {doing}: {brief(error)}", None


def _admit(entrant: Entrant, check: Checker) -> None:
    result = entrant.result
    with _reporting(entrant, "run the model"):
        entrant.runner = entrant.runner or entrant.opener()
        result.check = check(entrant.runner, result.precision == "float32")
        if not result.check.passed:
            result.error, entrant.runner = (
                "its outputs differ from the reference's, so it was not timed",
                None,
            )


def _in_turns(entrants: list[Entrant], job: Job, options: Options) -> list[Timing | None]:
    samples = [Samples() for _ in entrants]
    for _ in range(options.rounds):
        for entrant, taken in zip(entrants, samples):
            if entrant.runner is not None:
                with _reporting(entrant, "be timed"):
                    taken.take_turn(
                        entrant.runner, job, options.seconds, -(-FEWEST_FOR_P99 // options.rounds)
                    )
    return [taken.summary(job) if entrant.runner else None for entrant, taken in zip(entrants, samples)]


def _weigh(entrants: list[Entrant], job: Job, case: Case) -> None:
    def weigh(entrant: Entrant) -> None:
        try:
            entrant.result.memory = _memory.measure(entrant.opener, job)
        except RuntimeError as error:
            case.note(f"{entrant.result.label}: peak memory could not be measured: {error}")

    # A process takes seconds, and threads add little memory: one for each engine, at its most threads.
    by_threads = sorted(entrants, key=lambda entrant: entrant.result.threads or 0)
    chosen = {entrant.result.label: entrant for entrant in by_threads}
    with ThreadPoolExecutor(min(_hardware.usable_cores(), _MOST_MEMORY_PROCESSES)) as pool:
        list(pool.map(weigh, chosen.values()))


def _note_other_work(case: Case) -> None:
    settle()
    if (cores := sum(psutil.cpu_percent(0.2, percpu=True)) / 100) > _BUSY_CORES:
        case.note(f"other work was using {cores:.1f} cores, so these times may be too long")


def _measure(subject: Subject, job: Job, case: Case, options: Options, folder: Path, say: _Progress) -> None:
    title = f"{case.model} ({case.size})"
    say(f"{title}: loading engines and checking outputs")
    entrants = [*_lineup.ours(subject, options, job), *_lineup.peers(subject, options, job, case, folder)]
    case.results[:0] = [entrant.result for entrant in entrants]
    check = Checker(subject.reference, job)
    for entrant in entrants:
        _admit(entrant, check)
    say(f"{title}: timing")
    _note_other_work(case)
    for entrant, timing in zip(entrants, _in_turns(entrants, job, options)):
        entrant.result.timing = timing
        if timing and isinstance(entrant.runner, OurRunner):
            entrant.result.shares = shares(entrant.runner, job, timing)
            for reason in entrant.runner.model._model.engine.reasons:
                case.note(f"{entrant.result.label} fell back: {reason}")
    if options.tails:
        say(f"{title}: timing beside a busy process")
        with busy_core():
            for entrant, timing in zip(entrants, _in_turns(entrants, job, options)):
                entrant.result.busy_timing = timing
    for entrant in entrants:
        entrant.runner = None
    gc.collect()
    if options.memory:
        say(f"{title}: measuring peak memory")
        _weigh([entrant for entrant in entrants if entrant.result.timing], job, case)
    case.compare()


def _measure_loads(subject: Subject, job: Job, options: Options, say: _Progress) -> Iterator[LoadCase]:
    for entrant in _lineup.ours(subject, options, job):
        engine, size = entrant.result, (job.rows, job.length, job.new_tokens, job.sampling)
        case = LoadCase(
            subject.name, *size, engine.precision, engine.device, engine.threads, options.max_rows
        )
        with _reporting(entrant, "serve the model"):
            runner = entrant.opener()
            assert isinstance(runner, OurRunner)
            measure_load(runner, job, case, options, say)
        case.error = engine.error
        yield case


def _measure_requests(name: str, options: Options, report: Report, folder: Path, say: _Progress) -> None:
    subject = Subject(name, options.inputs, folder)
    for ten_times, job in subject.jobs(options):
        if options.load:
            report.loads += _measure_loads(subject, job, options, say)
            continue
        case = Case(name, job.rows, job.length, job.new_tokens, job.sampling, ten_times)
        _measure(subject, job, case, options, folder, say)
        report.cases.append(case)


def run(options: Options, report: Report) -> None:
    """Adds each case as it ends, so that an interrupted run keeps those."""
    say = _Progress(options)
    with say.bar, warnings.catch_warnings(action="ignore", category=FallbackWarning):  # they become notes
        for name in options.models:
            with tempfile.TemporaryDirectory(prefix="bigru_rt_bench_") as folder:
                say(f"{name}: compiling")
                if options.stream:
                    report.streams += StreamSubject(name, Path(folder)).measured(options, say)
                else:
                    _measure_requests(name, options, report, Path(folder), say)
            say.bar.update()
