"""How an optimized function runs, in words."""

from __future__ import annotations

from collections.abc import Iterator

from .._runtime.explain import rounding_note, work_of
from .dispatcher import Dispatcher, name_of
from .race import Race
from .routes import Level, Recording, Route

_LEVELS = {
    Level.WHOLE: "Level 1: the whole function is one native call.",
    Level.PARTS: "Level 2: the function runs in Python, and its parts natively where they can.",
    Level.ITSELF: "Level 3: the function runs as it is.",
}


def _lost(race: Race | None) -> Iterator[str]:
    if race is not None and race.lost:
        yield "The function itself was faster on some sizes of input, and runs for those."


def _recording(recording: Recording) -> Iterator[str]:
    plan, placement = recording.native.plan, recording.native.engine.placement
    yield f"A plan for inputs {', '.join(str(list(node.shape)) for node in plan.inputs)}:"
    lines = [*(placement.describe() if placement else ()), *work_of(plan), *_lost(recording.race)]
    if (error := recording.native.rounding_error) is not None:
        lines.append(rounding_note(recording.native.engine.options.precision, error))
    if guards := dict.fromkeys(node["reason"] for node in plan.nodes if node.op == "guard"):
        lines += ["Guards (a call that fails one runs the function):", *(f"  {reason}" for reason in guards)]
    yield from (f"  {line}" for line in lines)


def _route(route: Route) -> Iterator[str]:
    if route.recordings or route.reason:
        yield _LEVELS[route.level]
    if route.reason:
        yield f"{'Not for every call' if route.recordings else 'Not level 1'}, because: {route.reason}"
    yield from _lost(route.race)
    for recordings in route.recordings.values():
        for recording in recordings:
            yield from _recording(recording)


def explain(dispatcher: Dispatcher) -> str:
    lines = [line for route in list(dispatcher.routes.values()) for line in _route(route)]
    for part in list(dispatcher.parts.found.values()):
        own = [f"  {line}" for route in list(part.routes.values()) for line in _route(route)]
        lines += [f"Part: {name_of(part.function)}", *own] if own else []
    return "\n".join(lines) or "Nothing is compiled yet. That happens at the next call."
