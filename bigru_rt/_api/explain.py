"""A compiled model, in words."""

from __future__ import annotations

from collections import Counter

from .._plan.graph import Node, Plan
from .core import Core
from .inputs import shape_text

_FREE = ("given", "token", "slot", "const", "view", "reshape", "size", "guard", "bind")
_BLIND_SPOTS = (
    "Not seen: Python that behaves differently only at lengths or steps other than those verified, by way of "
    "a loop counter, a list's length, the clock or anything else that PyTorch is not told of."
)


def _size(weight: Node) -> str:
    return " x ".join(map(str, weight.shape[-2:]))


def _named(node: Node) -> str:
    match node.op:
        case "linear":
            fused = "" if node["activation"] == "none" else f" fused with {node['activation']}"
            slides = any(
                n.op == "view" and len({a for a, _ in n["axes"]}) < n.rank for n in _sources(node.inputs[0])
            )
            return f"{'convolution' if slides else 'linear'} {_size(node.inputs[1])}{fused}"
        case "gru_step":
            return f"fused GRU step, {node.shape[-1]} wide"
        case "gru_sequence":
            ways, _, width = node.inputs[2].shape
            return f"fused GRU sequence, {width} wide, {'both directions' if ways == 2 else 'one direction'}"
        case "attention":
            return f"fused Bahdanau attention, {node.inputs[1].shape[0]} wide"
        case "gather" if node.inputs[0].op == "const" and node.inputs[0].rank == 2:
            return f"table look-up {_size(node.inputs[0])}"
        case "host":
            return f"{node['label']} (in PyTorch)"
        case "reduce":
            return str(node["fn"])
    return node.op.replace("_", " ")


def _sources(node: Node) -> list[Node]:
    return [node.inputs[0]] if node.op == "reshape" else []


def _listed(title: str, nodes: list[Node]) -> list[str]:
    counts = Counter(_named(node) for node in nodes if node.op not in _FREE)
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


def explain(core: Core) -> str:
    inputs = ", ".join(f"{spec.name} {spec.dtype} {shape_text(spec)}" for spec in core.signature.inputs)
    lines = [f"Inputs: {inputs or 'none'}"]
    if core.plan is None or core.placement is None:
        lines.append("Runs in the model's own PyTorch code, one row at a time.")
    else:
        lines += [*core.placement.engine.describe(), *_work(core.plan)]
        if guards := dict.fromkeys(node["reason"] for node in core.plan.nodes if node.op == "guard"):
            outcome = (
                "raises" if core.replay is None or core.options.strict else "runs in the model's own code"
            )
            lines += [f"Guards (a row that fails one {outcome}):", *(f"  {reason}" for reason in guards)]
        lines += [*core.notes, _BLIND_SPOTS]
    lines += (
        ["Fallbacks:", *(f"  {reason}" for reason in core.fallbacks)]
        if core.fallbacks
        else ["Fallbacks: none"]
    )
    return "\n".join(lines)
