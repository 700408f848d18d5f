"""Finds the plans for one call, and holds them to the function's own results."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from .._capture.generality import Recordings
from .._capture.noise import TRIAL_KEY
from .._capture.numbers import ON_VALUE
from .._capture.probes import Probe
from .._capture.python.spelled import SPELLS, Spelled
from .._capture.sandbox import ModelCopy, Snapshot
from .._capture.stops import most_turns
from .._capture.ties import StableTies
from .._capture.trace import Stop, Trace, Unsupported, raised_at
from .._capture.verify import TOLERANCE
from .._plan.graph import Node, Plan, ordered
from .._plan.sizes import Size, symbols_in
from .._runtime import Options
from .call_model import CallModel
from .comparing import difference, rounding_error
from .domain import Domain
from .native_call import NativeCall
from .probes import CallProber
from .race import Race, size_of
from .routes import Recording

_MOST_PINS = 8  # with more, Python is following the data, and no other call will take the plan
_DIFFERS = "the recording differs from the function"
_DISPATCH = 10e-6  # seconds, about, that it takes to find the plan for a call
_LONG_LOOPS, _LONG_LOOP_WORK = (64, 512), 2**27  # the turns that are tried; and their weights in all


class _FollowsData(Unsupported):
    """No other way of recording will help."""


def _require_tame(trace: Trace) -> None:
    """A test that always comes out the same way may still be rolled with its loop. Others cannot."""
    reasons = [node["reason"] for node in trace.guards[0] if node.op == "guard"]
    pins = [x for x in reasons if x.startswith(("a value that Python", "values that Python"))]
    if len(pins) > _MOST_PINS:
        raise _FollowsData(max(set(pins), key=pins.count))
    for (line, _), outcomes in trace.branches.items():
        if min(outcomes.count(True), outcomes.count(False)) > _MOST_PINS // 2:
            raise _FollowsData(f"{ON_VALUE} at {line}")


def _require_rolled(plan: Plan, trace: Trace, counts: Sequence[int]) -> None:
    """Unrolled, a loop whose end depends on the data would only ever end at the same turn."""
    reasons = {node["reason"] for node in plan.effects if node.op == "guard"}
    for turns, repeat in trace.repeats.items():
        if repeat.guard["reason"] in reasons and not _inputs_behind([turns], trace) <= set(counts):
            raise _FollowsData(repeat.guard["reason"])
    for (line, _), outcomes in trace.branches.items():
        if len(outcomes) > 2 and len(set(outcomes)) > 1:
            raise _FollowsData(f"{ON_VALUE} at {line}, in a loop whose turns differ")


def cause_of(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    where = raised_at(error)
    return f"{SPELLS}{where}" if Spelled.__name__ in str(error) else f"recording it raised {error!r}{where}"


def _inputs_behind(sizes: Iterable[Size], trace: Trace) -> set[int]:
    """The inputs from whose values these sizes come."""
    symbols = {k for size in sizes for k in symbols_in(size)}
    binds = [node for node in trace.guards[0] if node.op == "bind" and node["symbol"] in symbols]
    return _inputs_of(binds)


def _inputs_of(nodes: Sequence[Node]) -> set[int]:
    return {node["index"] for node in ordered(nodes) if node.op == "given"}


class _Search:
    def __init__(self, model: CallModel, leaves: Sequence[Any], options: Options) -> None:
        self._model, self._leaves = model, leaves
        self._integers = [k for k, kind in enumerate(model.kinds) if kind == ("number", int)]
        self._prober = CallProber(model.example(leaves), self._integers, model.accepts)
        self._options = replace(options, expected_lengths=self._prober.example.sizes)
        self._last: Trace | None = None

    def _record(self, probe: Probe, stop: Stop | None) -> tuple[Plan, Trace]:
        plan, self._last = self._model.record(self._prober.shapes(), probe, stop)
        _require_tame(self._last)
        return plan, self._last

    def _native(self, plan: Plan, trace: Trace, precision: str = "float32") -> NativeCall:
        options = replace(self._options, precision=precision)
        return NativeCall(plan, options, len(self._leaves), self._model.results[trace])

    def _find_counts(self) -> None:
        """The integer arguments that bound a loop, by a recording in which all of them are small."""
        self._prober.counts = []
        if self._integers and not self._model.fixed:
            _, trace = self._record(self._prober.brief, None)
            bounds = _inputs_behind(trace.repeats, trace) | _inputs_of(trace.counter_bounds())
            self._prober.counts = sorted(bounds.intersection(self._integers))

    def _refusal(
        self, natives: Sequence[NativeCall], probe: Probe, copy: ModelCopy | None = None
    ) -> str | None:
        """Why no plan takes the probe, or None if one does. Raises if its result is wrong."""
        model, reasons = self._model, []
        for native in natives:
            got, reason = native.call(model.leaves(probe.row), probe.sizes, TRIAL_KEY)
            if reason is None:
                break
            reasons.append(reason)
        else:
            return reasons[0]
        if difference(got, model.run(probe.row, copy)) <= TOLERANCE:
            return None
        if copy is not None:  # it is being steered, which works for one run
            raise Unsupported(_DIFFERS)
        with StableTies():
            expected = model.run(probe.row, model.sandbox.fresh())
            noise = difference(model.run(probe.row, model.sandbox.nudged()), expected)
        if difference(got, expected) > TOLERANCE + 30 * noise:
            raise Unsupported(_DIFFERS)
        return None

    def _agrees(self, plan: Plan, probe: Probe) -> bool:
        assert self._last is not None
        with contextlib.suppress(Exception), StableTies():
            return self._refusal([self._native(plan, self._last)], probe, self._model.following()) is None
        return False

    def _takes(self, natives: Sequence[NativeCall], probe: Probe | None) -> bool:
        """Whether the function accepts the probe, and a plan gives its result."""
        try:
            return probe is not None and self._refusal(natives, probe) is None
        except Unsupported:
            return False

    def _fewest(self, natives: Sequence[NativeCall], probe_at: Callable[[int], Probe | None]) -> int:
        """A loop may do something else when it turns once or not at all."""
        return next((n + 1 for n in (2, 1) if not self._takes(natives, probe_at(n))), 1)

    def _longest(self, natives: Sequence[NativeCall], stop: Stop | None) -> int:
        """Python could branch on a loop's counter beyond what has been tried."""
        affordable = _LONG_LOOP_WORK // max(sum(x.numel() for x in self._model.sandbox.weights), 1)
        given = max(self._leaves[k] for k in self._prober.counts)
        longest = max(min(max(affordable, _LONG_LOOPS[0]), _LONG_LOOPS[1]), 2 * given)
        probe = self._prober.with_counts(longest) if stop is None else self._prober.unchecked(longest)
        if probe is None or stop is None:
            return longest if self._takes(natives, probe) else 0
        run = functools.partial(self._model.run, probe.row, self._model.following())
        with contextlib.suppress(Exception):
            return longest if most_turns(run, stop.place, stop.goes_on) >= longest - 2 else 0
        return 0

    def _domain(self, natives: Sequence[NativeCall], trace: Trace) -> Domain:
        """The example is always in it."""
        prober, ranges, least = self._prober, {k: (x, x) for k, x in self._model.fixed.items()}, []
        if prober.counts:
            fewest, longest = self._fewest(natives, prober.with_counts), self._longest(natives, trace.stop)
            for k in prober.counts:
                ranges[k] = min(fewest, self._leaves[k]), max(longest, self._leaves[k])
        for group, size in enumerate(prober.example.sizes):
            is_looped = any(group in symbols_in(turns) for turns in trace.repeats)
            probe_at = functools.partial(prober.with_size, group)
            least.append(min(self._fewest(natives, probe_at), size) if is_looped else 1)
        return Domain(prober.shapes(), self._model.unused, least, ranges)

    def _note_rounding(self, natives: Sequence[NativeCall]) -> None:
        model, example = self._model, self._prober.example
        for native in natives:
            got, reason = native.call(model.leaves(example.row), example.sizes, TRIAL_KEY)
            if reason is None:
                native.rounding_error = rounding_error(got, model.run(example.row))

    def _attempt(self, probe: Probe, other: Probe) -> tuple[list[NativeCall], Domain]:
        model, prober = self._model, self._prober
        recordings = Recordings(
            self._record, lambda x: model.run(x.row, model.following()), self._agrees, probe, other
        )
        found = list(recordings.general())
        _require_rolled(*found[0], prober.counts)
        natives = [self._native(*each) for each in found]
        if reason := self._refusal(natives, prober.example):
            raise Unsupported(reason)
        reasons = [self._refusal(natives, each) for each in prober.with_other_contents()]
        if reasons and all(reasons):
            raise _FollowsData(reasons[0])
        for each in prober.with_other_sizes():
            self._refusal(natives, each)
        domain = self._domain(natives, found[0][1])
        if self._options.precision != "float32":
            natives = [self._native(*each, self._options.precision) for each in found]
            self._note_rounding(natives)
        return natives, domain

    def natives(self) -> tuple[list[NativeCall], Domain]:
        """Raises Unsupported, with the first reason that it met."""
        failures = []
        self._find_counts()
        for pair in self._prober.for_recording():
            try:
                return self._attempt(*pair)
            except (MemoryError, _FollowsData):
                raise
            except Exception as error:
                failures.append(error)
        raise failures[0]

    def gain(self, natives: Sequence[NativeCall]) -> float:
        """How many times as fast the plans are, on the example."""
        model, (row, sizes, _) = self._model, self._prober.example

        def seconds(job: Callable[[], Any]) -> float:
            begun = time.perf_counter()
            job()
            return time.perf_counter() - begun

        def ours() -> bool:
            return any(x.call(model.leaves(row), sizes, TRIAL_KEY)[1] is None for x in natives)

        def theirs(copy: ModelCopy) -> float:
            return seconds(model.prepared(copy, [x.clone() for x in row]))

        check = Snapshot(model.sandbox.survey, model.sandbox.weights).holds
        return model.sandbox.run(theirs) / (min(seconds(ours), seconds(ours)) + seconds(check) + _DISPATCH)


def record(model: CallModel, leaves: Sequence[Any], options: Options) -> list[Recording]:
    """Plans that follow the call's numbers if there are any, or else plans that hold them fixed."""
    search, found, failure = _Search(model, leaves, options), list[tuple[list[NativeCall], Domain]](), ""
    numbers = {k: leaves[k] for k, kind in enumerate(model.kinds) if kind[0] in ("number", "scalar")}
    for model.fixed in ({}, numbers)[: 1 + bool(numbers)]:
        try:
            found.append(search.natives())
        except MemoryError:
            raise
        except Exception as error:
            failure = failure or cause_of(error)
            if isinstance(error, _FollowsData):
                break
        if found and not found[-1][0][0].host_calls:
            break
    if not found:
        raise Unsupported(failure)
    natives, domain = min(found, key=lambda pair: len(pair[0][0].host_calls))
    if options.strict and natives[0].host_calls:
        raise Unsupported(f"{natives[0].host_calls[0]} has no native kernel")
    race = None if model.draws or options.strict else Race(size_of(leaves), search.gain(natives))
    return [Recording(native, domain, race) for native in natives]
