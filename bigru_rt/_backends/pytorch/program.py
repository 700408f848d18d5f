"""A plan with its constants on a device. It never changes, so threads can share it."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..._plan.graph import Node, Plan, Step
from ..._plan.sizes import evaluate
from .fitting import conditions
from .kernels import Kernels
from .stepper import Want
from .tensors import upload

PRECISIONS = ("float32", "bfloat16", "bfloat16_dot", "float16", "int8")


def _stored(value: np.ndarray, precision: str, device: torch.device) -> Tensor:
    exact = upload(value, torch.device("cpu"))
    if precision == "float32" or not exact.numel():
        return exact.to(device)
    if precision == "int8":
        scale = (exact.abs().amax(-1, keepdim=True) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        rounded = (exact / scale).round_().mul_(scale)
    else:
        rounded = exact.to(getattr(torch, precision.removesuffix("_dot")))
    # A matrix that the precision cannot hold stays as it is.
    return (rounded if rounded.isfinite().all() else exact).to(device)


class Program:
    def __init__(self, plan: Plan, device: torch.device, precision: str, kernels: Kernels) -> None:
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
        self.plan, self.device, self.precision, self.kernels = plan, device, precision, kernels
        self.codes = {node: code for code, node in enumerate(plan.nodes, 1)}
        self.conditions = {node: found for node in plan.nodes if (found := conditions(node))}
        self.kept = [node for node in plan.kept if node.op != "const"]
        self.vocab = evaluate(plan.step.logits.shape[0], ()) if plan.step else 0

        uses = [(x, k in n.definition.matrices) for n in plan.nodes for k, x in enumerate(n.inputs)]
        uses += [(x, False) for x in (*plan.outputs, *(root for step in plan.steps for root in step.roots))]
        self.constants: dict[Node, Tensor] = {}
        self.weights: dict[Node, Tensor] = {}
        for node, is_weight in sorted(dict.fromkeys(uses), key=lambda use: use[1]):
            if node.op == "const" and not is_weight:
                self.constants[node] = upload(node["value"], device)
            elif is_weight and precision == "float32" and node in self.constants:
                self.weights[node] = self.constants[node]
            elif is_weight:
                self.weights[node] = _stored(node["value"], precision, device)
        self._schedules: dict[tuple[bool, Want], list[Node]] = {}

    def step(self, first: bool) -> Step:
        step = self.plan.first if first else self.plan.step
        assert step is not None
        return step

    def schedule(self, first: bool, want: Want) -> list[Node]:
        """The nodes that a step must run to give what is wanted."""
        if (first, want) not in self._schedules:
            step = self.step(first)
            extras = {Want.SCORES: step.scores, Want.LOGITS: step.logits, Want.ATTENTION: step.attention}
            wanted = [node for flag, node in extras.items() if flag in want and node is not None]
            self._schedules[first, want] = self.plan.step_nodes([*step.guards, *step.updates, *wanted])
        return self._schedules[first, want]
