"""A compiled model, in words."""

from __future__ import annotations

from collections import Counter

from .._errors import warn
from .._plan.graph import Node, Plan
from .._plan.streaming import FramePlan
from .inputs import shape_text
from .model import CompiledModel

_BLIND_SPOTS = (
    "Not seen: state outside the model, such as the clock; and, at lengths or steps other than those "
    "verified, a branch on a plain Python loop counter or on a list that a loop fills."
)
_LARGE_ERROR = 0.05
_ROUNDING = "Error at {} on the example: "


def rounding_note(precision: str, error: float) -> str:
    return f"{_ROUNDING.format(precision)}{error:.2%}."


def warn_if_large(precision: str, error: float) -> None:
    if error > _LARGE_ERROR:
        warn(
            f"at precision={precision!r}, the results for the example are off by {error:.0%}. Inputs or "
            "weights of very different sizes, such as one feature in other units, do not suit it",
            UserWarning,
        )


def _notes(model: CompiledModel) -> list[str]:
    """A file may be loaded at another precision than it was compiled with, and holds no example."""
    precision = model.options.precision
    heading = _ROUNDING.format(precision)
    if precision == "float32" or any(note.startswith(heading) for note in model.notes):
        return model.notes
    return [*model.notes, f"{heading}not measured. Compiling at that precision measures it."]


def _listed(title: str, nodes: list[Node]) -> list[str]:
    counts = Counter(name for node in nodes if (name := node.definition.describe(node)))
    return (
        [f"{title}:", *(f"  {name}{f' ({n} times)' * (n > 1)}" for name, n in counts.items())]
        if counts
        else []
    )


def work_of(plan: Plan) -> list[str]:
    if plan.step is None:
        return _listed("Forward pass", plan.start_nodes)
    lines = _listed("Once a request", plan.start_nodes)
    lines += [*_listed("Each step", plan.step_nodes(plan.step.roots)), "  fused sampler"]
    lines += ["The first step differs from the others, and has its own plan."] * (plan.first is not None)
    return [
        *lines,
        f"Carried between steps: {', '.join(str(list(slot.shape)) for slot in plan.slots) or 'nothing'}",
    ]


def _work_of_stream(frames: FramePlan) -> list[str]:
    timing, shapes = frames.timing, [str(list(shape)) for shape in frames.slot_shapes[:-1]]
    return [
        *_listed(f"Each step, of {timing.hop} frame(s) in and {timing.rate} out", frames.steady.start_nodes),
        f"Carried between steps: {', '.join(shapes) or 'nothing'}",
        f"Delay: {timing.delay} frame(s) of output",
    ]


def explain(model: CompiledModel) -> str:
    inputs = ", ".join(f"{spec.name} {spec.dtype} {shape_text(spec)}" for spec in model.signature.inputs)
    lines = [f"Inputs: {inputs or 'none'}"]
    if model.plan is None or model.engine.placement is None:
        lines.append(
            "Runs in the model's own PyTorch code: rows together if they are independent, else one at a time."
        )
    else:
        is_stream = model.signature.is_stream
        plan = model.frame_plan.edge if is_stream else model.plan
        lines += model.engine.placement.describe()
        lines += _work_of_stream(model.frame_plan) if is_stream else work_of(plan)
        if guards := dict.fromkeys(node["reason"] for node in plan.nodes if node.op == "guard"):
            outcome = "raises" if model.engine.refusal or is_stream else "runs in the model's own code"
            if count := len(model.engine.branches):
                others = f"{count} further plans" if count > 1 else "a further plan"
                outcome = f"tries {others}, for other branches of the model, and then {outcome}"
            lines += [f"Guards (a row that fails one {outcome}):", *(f"  {reason}" for reason in guards)]
        lines += [*_notes(model), _BLIND_SPOTS]
    lines += (
        ["Fallbacks:", *(f"  {reason}" for reason in model.engine.reasons)]
        if model.engine.reasons
        else ["Fallbacks: none"]
    )
    return "\n".join(lines)
