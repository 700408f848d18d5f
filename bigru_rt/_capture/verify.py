"""Holds a plan to the model's own results before it is used."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._backends.interface import Batch, Engine, Fault
from .._plan import build, ops
from .._plan.evaluate import GuardError, evaluate_nodes
from .._plan.graph import Node, Plan, ordered
from .._plan.sizes import evaluate_real, symbol, symbols_in
from .arguments import to_array
from .probes import LONG, SHORT, Probe
from .ties import StableTies
from .trace import Unsupported
from .user_model import UserModel

TOLERANCE = 1e-4
MASKED = 1e4  # values beyond this are masks, and do not set the scale
_MOST_EDGES = 8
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

    @property
    def shortfalls(self) -> list[str]:
        return list(dict.fromkeys(reason for probe, reason in self.tripped if probe.is_ordinary))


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
        raise Unsupported(
            "the model gives different results each time, as with Python's or NumPy's random numbers"
        )
    return float(errors[errors > allowed].max(initial=0))


def verify(
    model: UserModel, engine: Engine, probes: Sequence[Probe], tokens: Callable[[int], list[int]]
) -> Findings:
    findings, rejected, accepted = Findings(), set(), set()
    trials = [(probe, tokens(_STEPS if number else LONG_DECODE)) for number, probe in enumerate(probes)]
    if len(probes) > 1 and (sweep := model.tokens_to_try()):
        trials.append((probes[0]._replace(is_ordinary=False), sweep))
    for probe, fed in trials:
        batch = Batch(np.array([probe.sizes], np.int64), model.columns(probe.row))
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


def edges(plan: Plan, usual: Sequence[int]) -> list[tuple[int, ...]]:
    """The sizes at which a guard that two sizes differ fails, as where `squeeze()` meets a size of 1."""
    found = []
    for guard in plan.effects:
        test = guard.inputs[0]
        if test.attrs.get("fn") == "ne" and all(x.op in ("size", "const") for x in test.inputs):
            a, b = (x["dim"] if x.op == "size" else float(x["value"]) for x in test.inputs)
            if len(used := symbols_in(a) | symbols_in(b)) == 1 and (k := used.pop()) < len(usual):
                trials = ((*usual[:k], n, *usual[k + 1 :]) for n in range(1, LONG))
                with contextlib.suppress(ArithmeticError):
                    found += [sizes for sizes in trials if evaluate_real(a, sizes) == evaluate_real(b, sizes)]
    return list(dict.fromkeys(found))[:_MOST_EDGES]


def _eased(guard: Node) -> Node | None:
    test = guard.inputs[0]
    if test["fn"] == "ne":
        return None
    smaller, larger = test.inputs
    return ops.rebuild(
        guard, [build.apply("le", smaller, build.apply("add", larger, int(test["fn"] == "le")))]
    )


def with_boundaries(plan: Plan, probes: Sequence[Probe]) -> Plan:
    """Lets each comparison that these rows fail pass the one case next to those that it allows.

    `if length < width: pad()` is recorded padding, and padding by nothing is the other branch. Keep the
    result only if the same rows now agree with the model: then that one case has been tried.
    """
    failed = set()
    for probe in probes:
        values, symbols = {x: to_array(given)[0] for x, given in zip(plan.inputs, probe.row)}, [*probe.sizes]
        with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):  # later effects may not fit
            for effect in plan.effects:
                try:
                    evaluate_nodes(ordered([effect], values), values, symbols)
                except GuardError:
                    failed.add(effect)

    def has_boundary(test: Node) -> bool:
        fn, is_of_sizes = test.attrs.get("fn"), all(x.op in ("size", "const") for x in test.inputs)
        return fn == "lt" or (fn in ("le", "ne") and is_of_sizes)

    effects = (_eased(e) if e in failed and has_boundary(e.inputs[0]) else e for e in plan.effects)
    return replace(plan, effects=tuple(filter(None, effects)))
