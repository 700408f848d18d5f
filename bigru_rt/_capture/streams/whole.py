"""One call over the whole signal."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from ..._backends.interface import Engine
from ..._plan.graph import Plan, ordered
from ..._plan.optimise import optimise
from ..._plan.streaming import FramePlan, NotCausal, holds_at, is_about_sizes
from ..._signature import Signature
from ..capture import Captured, MakeEngine, capture
from ..probes import LONG, SHORT, Prober, Row
from ..trace import Unsupported
from ..user_model import ForwardPass
from ..verify import verify
from .blame import blamed
from .model import Named, StreamedModel

_LONGEST_PROBE = 2**14


class _WholeSignal(Named):
    """It takes rows that differ from the example in time alone, whatever else the model would take."""

    def __init__(self, model: StreamedModel) -> None:
        super().__init__(model.whole, model)
        self._example = model.rows[0]
        self.prober = Prober(model.rows, self._accepts)
        del self.prober.groups[1:]

    def _accepts(self, row: Row) -> bool:
        with contextlib.suppress(Exception):
            self.call(row)
            return True
        return False

    def run(self, row: Row, *arguments: Any, **options: Any) -> Any:
        for k, (x, example) in enumerate(zip(row, self._example)):
            resized = {(k, axis) for axis, size in enumerate(example.shape) if x.shape[axis] != size}
            if not resized <= {axis for group in self.prober.groups for axis in group}:
                raise ValueError("only the time axis of a stream can vary")
        return super().run(row, *arguments, **options)


def host_reasons(plan: Plan) -> tuple[str, ...]:
    return tuple({f"{x['label']} has no native kernel": None for x in plan.nodes if x.op == "host"})


def _require_any_length(user_model: _WholeSignal, frames: FramePlan, engine: Engine) -> None:
    """A stream cannot know its length, so where the model branches on that, both ways must agree."""
    lengths = [*range(max(SHORT) + 1, LONG)]
    lengths += [int(frames.longest) + 1] if LONG <= frames.longest + 1 < _LONGEST_PROBE else []
    for guard in frames.length_guards:
        failing = [n for n in lengths if not holds_at(guard, n)]
        probes = [user_model.prober.at([n]) for n in dict.fromkeys(failing[:1] + failing[-1:])]
        with contextlib.suppress(Unsupported):
            unfit = verify(user_model, engine, probes, lambda _: []).tripped
            if not any(frames.shortest <= probe.sizes[0] <= frames.longest for probe, _ in unfit):
                continue
        raise NotCausal(f"it depends on the whole signal's length, through {guard['reason']}")


def _require_any_values(user_model: _WholeSignal, plan: Plan, engine: Engine) -> None:
    """A branch on the signal's values may stay as a guard only if it is like an assertion."""
    reasons, wrong = set[str](), list[str]()
    for guard in plan.effects:
        sources = ordered([guard])
        if any(x.op == "given" and not x.is_static for x in sources):
            reasons.add(guard["reason"])
            wrong += [guard["reason"]] * any(
                x.op == "size" for x in sources
            )  # a mean tells nothing until the end
    if reasons:
        probes = user_model.prober.for_verifying(LONG)
        probes.append(
            probes[0]._replace(row=tuple(x * 0 if x.is_floating_point() else x for x in probes[0].row))
        )
        wrong += [
            why for _, why in verify(user_model, engine, probes, lambda _: []).tripped if why in reasons
        ]
    if wrong:
        raise NotCausal(f"it depends on the whole signal, through {wrong[0]}")


def _require_streamable(user_model: _WholeSignal, plan: Plan, frames: FramePlan, make: MakeEngine) -> None:
    if plan.effects:
        about_values = tuple(guard for guard in plan.effects if not is_about_sizes(guard))
        engine = make(optimise(replace(plan, effects=about_values)))
        _require_any_length(user_model, frames, engine)
        _require_any_values(user_model, plan, engine)


def capture_whole(model: StreamedModel, make: MakeEngine) -> tuple[Captured, ForwardPass]:
    user_model = _WholeSignal(model)
    if not user_model.prober.groups:
        raise NotCausal("it takes only inputs of the example's shape, so it has no time axis")
    found = capture(user_model, model.rows, Signature(()), make)
    if not found.plans:
        raise NotCausal(found.fallback_reasons[0])
    longest, refusals = dict[Plan, float](), list[NotCausal]()
    for plan in found.plans:
        try:
            frames = FramePlan(optimise(plan))
            _require_streamable(user_model, plan, frames, make)
            longest[plan] = frames.longest
        except NotCausal as refusal:
            refusals.append(refusal)
    if not longest:
        raise blamed(refusals[0], model, found)
    plan = max(longest, key=longest.__getitem__)
    # `self` is where a stream's state is meant to be.
    cautions = tuple(caution for caution in found.cautions if "keeps state" not in caution)
    return replace(found, plans=(plan,), fallback_reasons=host_reasons(plan), cautions=cautions), user_model
