"""A plan that stands for a whole call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._backends.interface import Batch
from .._capture.arguments import to_array
from .._fallback import FallbackEngine, Options
from .._fallback.faults import reason_of
from .._plan.graph import Plan
from .._plan.optimise import optimise
from .._signature import Signature
from .structure import Structure, from_tensor, leaf_kinds, unflatten


class Results(NamedTuple):
    """How a plan's outputs become the call's outcome."""

    structure: Structure
    types: Sequence[tuple[torch.dtype, torch.device]]
    passed: dict[int, int]  # the results that are one of the call's own leaves, and no output


def _column(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor):
        return np.array([leaf])
    try:
        return (to_array(leaf) if leaf.is_complex() else leaf.numpy())[None]
    except (TypeError, RuntimeError):  # it is on a GPU, needs a gradient, or has a dtype that NumPy lacks
        return to_array(leaf.to_dense())[None]


class NativeCall:
    def __init__(self, plan: Plan, options: Options, leaves: int, results: Results) -> None:
        self.plan = optimise(plan)
        self.engine = FallbackEngine(Signature(()), self.plan, options, None, ())
        self.draws = len(plan.inputs) > leaves
        self.host_calls = [*dict.fromkeys(node["label"] for node in plan.nodes if node.op == "host")]
        self.rounding_error: float | None = None  # at a reduced precision, on the first call
        self._structure, self._passed = results.structure, results.passed
        self._outputs = [
            (
                None if kind[0] == "tensor" else kind,
                dtype,
                device,
                (dtype, device.type) == (torch.float32, "cpu"),
            )
            for n, (kind, (dtype, device)) in enumerate(zip(leaf_kinds(results.structure), results.types))
            if n not in results.passed
        ]

    def call(
        self, leaves: Sequence[Any], sizes: Sequence[int] | np.ndarray, key: Sequence[float] | None
    ) -> tuple[Any, str | None]:
        """The outcome; or else why this plan cannot give it. `key` is of the noise, if the plan draws."""
        columns = list(map(_column, leaves))
        if self.draws:
            columns.append(np.array([key], np.float32))
        batch = Batch(np.asarray(sizes, np.int64)[None], columns)
        outputs, faults = self.engine.run(lambda placement: placement.forward(batch))
        if faults:
            return None, reason_of(faults[0])
        results = []
        for output, (kind, dtype, device, is_ready) in zip(outputs, self._outputs):
            tensor = torch.from_numpy(output[0, ...] if type(output) is np.ndarray else output[0])
            if not is_ready:
                tensor = (torch.view_as_complex(tensor) if dtype.is_complex else tensor).to(device, dtype)
            try:
                results.append(tensor if kind is None else from_tensor(kind, tensor))
            except LookupError:
                return None, "a token that has no word"
        for n, k in self._passed.items():
            results.insert(n, leaves[k])
        return unflatten(self._structure, iter(results)), None
