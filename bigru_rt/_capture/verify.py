"""Holds a plan to the model's own results before it is used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._backends.interface import Batch, Engine, Fault
from .._plan import build, ops
from .._plan.graph import Node, Plan
from .._plan.sizes import symbol
from .probes import SHORT, Probe
from .ties import StableTies
from .trace import Unsupported
from .user_model import UserModel

TOLERANCE = 1e-4
MASKED = 1e4  # values beyond this are masks, and do not set the scale
_STEPS, LONG_DECODE = 5, 160


@dataclass
class Findings:
    passed: list[Probe] = field(default_factory=list)
    tripped: list[tuple[Probe, str]] = field(
        default_factory=list
    )  # the model took these, and the plan did not
    excluded: dict[tuple[int, ...], str] = field(default_factory=dict)  # sizes that need a guard
    steps: int = 0
    error: float = 0.0


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    if got.shape != expected.shape:
        return np.inf
    finite = np.isfinite(expected)
    if (
        not np.array_equal(got[~finite], expected[~finite], equal_nan=True)
        or not np.isfinite(got[finite]).all()
    ):
        return np.inf
    size = np.abs(expected[finite].astype(np.float64))
    scale = max(size[size < MASKED].max(initial=0), 1e-3)
    return float(
        (np.abs(got[finite] - expected[finite].astype(np.float64)) / np.maximum(size, scale)).max(initial=0)
    )


def batch_of(model: UserModel, probe: Probe) -> Batch:
    return Batch(np.array([probe.sizes], np.int64), model.columns(probe.row))


def _in_engine(engine: Engine, batch: Batch, tokens: Sequence[int]) -> tuple[list[np.ndarray], list[Fault]]:
    if not tokens:
        outputs, faults = engine.forward(batch)
        return [] if faults else [np.asarray(output[0]) for output in outputs], faults
    rows, faults = engine.prefill(batch)
    scores = []
    for token in tokens if not faults else ():
        result, faults = rows.step(np.array([token]))
        if faults:
            break
        scores.append(result[0].copy())
    return scores, faults


def _disagreement(model: UserModel, probe: Probe, tokens: Sequence[int], got: list, expected: list) -> float:
    """The largest error that the model's own sensitivity to rounding does not explain, or 0."""
    errors = np.array([*map(relative_error, got, expected)])
    if errors.max(initial=0) <= TOLERANCE:
        return 0
    noise = np.zeros(len(errors))
    nudged = [*map(relative_error, model.run(probe.row, tokens, model.sandbox.nudged()), expected)][
        : len(errors)
    ]
    noise[: len(nudged)] = nudged
    allowed = TOLERANCE + 30 * (np.maximum.accumulate(noise) if tokens else noise)
    again = [*map(relative_error, model.run(probe.row, tokens), expected)]
    if max(again) > TOLERANCE:
        raise Unsupported("the model gives different results each time")
    return float(errors[errors > allowed].max(initial=0))


def verify(
    model: UserModel, engine: Engine, probes: Sequence[Probe], tokens: Callable[[int], list[int]]
) -> Findings:
    findings, rejected, accepted = Findings(), set(), set()
    trials = [(probe, tokens(_STEPS if number else LONG_DECODE)) for number, probe in enumerate(probes)]
    if len(probes) > 1 and (sweep := model.tokens_to_try()):
        trials.append((probes[0]._replace(is_ordinary=False), sweep))
    for probe, fed in trials:
        batch = batch_of(model, probe)
        try:
            expected = model.run(probe.row, fed)
        except Exception:
            if probe.is_ordinary and not _in_engine(engine, batch, fed[:1])[1]:
                rejected.add(probe.sizes)
            continue
        accepted.add(probe.sizes)
        got, faults = _in_engine(engine, batch, fed[: len(expected)])
        if error := _disagreement(model, probe, fed, got, expected):
            with StableTies():
                expected = model.run(probe.row, fed)
                error = _disagreement(model, probe, fed, got, expected)
        if error:
            if min(probe.sizes, default=np.inf) > max(SHORT) or probe.row is probes[0].row:
                where = f" at lengths {list(probe.sizes)}" if probe.sizes else ""
                raise Unsupported(f"the recording differs from the model by {error:.1e}{where}")
            # Code that squeezes every axis does something else where a length is 1.
            findings.excluded[probe.sizes] = reason = "a very short input, which the model treats differently"
            findings.tripped.append((probe, reason))
        elif faults:
            findings.tripped.append((probe, faults[0].detail or "sizes that the recording does not fit"))
            findings.passed += [probe] * (len(got) >= _STEPS)
        else:
            findings.passed.append(probe)
        if not error:
            findings.steps = max(findings.steps, len(got) if fed else 0)
            findings.error = max([findings.error, *map(relative_error, got[:_STEPS], expected)])
    findings.excluded |= dict.fromkeys(rejected - accepted, "a length that the model rejects")
    return findings


def with_guards(plan: Plan, excluded: dict[tuple[int, ...], str]) -> Plan:
    """Keeps the plan from the sizes at which it is wrong."""
    sizes = [ops.size(symbol(k)) for k in range(plan.input_symbols)]
    guards: list[Node] = []
    for values, reason in excluded.items():
        # With several inputs, the short one is to blame whatever the others' lengths.
        blamed = [(size, n) for size, n in zip(sizes, values) if n <= max(SHORT) or min(values) > max(SHORT)]
        tests = (build.apply("ne", size, n) for size, n in blamed)
        guards.append(ops.guard(functools.reduce(functools.partial(build.apply, "max"), tests), reason))
    return replace(plan, effects=(*guards, *plan.effects))
