"""A compiled model, in words."""

from __future__ import annotations

from collections import Counter

from .._plan.graph import Node, Plan
from .inputs import shape_text
from .model import CompiledModel

_BLIND_SPOTS = (
    "Not seen: Python that behaves differently only at lengths or steps other than those verified, by way of "
    "a loop counter, a list's length, the clock or anything else that PyTorch is not told of."
)


def _listed(title: str, nodes: list[Node]) -> list[str]:
    counts = Counter(name for node in nodes if (name := node.definition.describe(node)))
    return (
        [f"{title}:", *(f"  {name}{f' ({n} times)' * (n > 1)}" for name, n in counts.items())]
        if counts
        else []
    )


def _work(plan: Plan) -> list[str]:
    if plan.step is None:
        return _listed("Forward pass", plan.start_nodes)
    lines = _listed("Once a request", plan.start_nodes)
    lines += [*_listed("Each step", plan.step_nodes(plan.step.roots)), "  fused sampler"]
    lines += ["The first step differs from the others, and has its own plan."] * (plan.first is not None)
    return [
        *lines,
        f"Carried between steps: {', '.join(str(list(slot.shape)) for slot in plan.slots) or 'nothing'}",
    ]


def explain(model: CompiledModel) -> str:
    inputs = ", ".join(f"{spec.name} {spec.dtype} {shape_text(spec)}" for spec in model.signature.inputs)
    lines = [f"Inputs: {inputs or 'none'}"]
    if model.plan is None or model.engine.placement is None:
        lines.append(
            "Runs in the model's own PyTorch code: rows together if they are independent, else one at a time."
        )
    else:
        lines += [*model.engine.placement.engine.describe(), *_work(model.plan)]
        if guards := dict.fromkeys(node["reason"] for node in model.plan.nodes if node.op == "guard"):
            outcome = "raises" if model.engine.refusal else "runs in the model's own code"
            lines += [f"Guards (a row that fails one {outcome}):", *(f"  {reason}" for reason in guards)]
        lines += [*model.notes, _BLIND_SPOTS]
    lines += (
        ["Fallbacks:", *(f"  {reason}" for reason in model.engine.reasons)]
        if model.engine.reasons
        else ["Fallbacks: none"]
    )
    return "\n".join(lines)
