"""A plan that stands for a whole call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._backends.interface import Batch
from .._capture.arguments import to_array
from .._fallback import FallbackEngine, Options
from .._fallback.faults import reason_of
from .._plan.graph import Plan
from .._plan.ops.noise import KEY_BITS
from .._plan.optimise import optimise
from .._plan.sizes import symbols_in
from .._signature import Signature
from .structure import Structure, from_tensor, leaf_kinds, unflatten


def _array(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor):
        return np.asarray(leaf)
    try:
        return to_array(leaf) if leaf.is_complex() else leaf.numpy()
    except (TypeError, RuntimeError):  # it is on a GPU, needs a gradient, or has a dtype that NumPy lacks
        return to_array(leaf) if leaf.is_floating_point() else leaf.numpy(force=True)


class NativeCall:
    def __init__(
        self,
        plan: Plan,
        options: Options,
        kinds: Sequence[Structure],
        fixed: dict[int, Any],
        result: Structure,
        result_types: Sequence[tuple[torch.dtype, torch.device]],
    ) -> None:
        """`fixed` has the numbers among the leaves that the plan holds as constants."""
        self.plan = optimise(plan)
        self.engine = FallbackEngine(Signature(()), self.plan, options, None, ())
        self.draws = len(plan.inputs) > len(kinds)
        self.host_calls = [*dict.fromkeys(node["label"] for node in plan.nodes if node.op == "host")]
        self._fixed, self._result = fixed, result
        self._outputs = [(kind, *types) for kind, types in zip(leaf_kinds(result), result_types)]
        # For each axis its size, or the negative number -1 - k for symbol k.
        self._shapes = [
            [dim if isinstance(dim, int) else -1 - min(symbols_in(dim)) for dim in node.shape]
            for node in plan.inputs[: len(kinds)]
        ]
        self._last: tuple[list[Any], list[int] | None] = [None], None

    def sizes(self, leaves: Sequence[Any], shapes: list[Any]) -> list[int] | None:
        """The symbols' values, or None if the plan is for other shapes or numbers."""
        if self._fixed and any(leaves[k] != value for k, value in self._fixed.items()):
            return None
        last = self._last
        if shapes != last[0]:
            last = self._last = shapes, self._matched(shapes)
        return last[1]

    def _matched(self, shapes: list[Any]) -> list[int] | None:
        sizes = [0] * self.plan.input_symbols
        for shape, dims in zip(shapes, self._shapes):
            if len(shape) != len(dims):
                return None
            for size, dim in zip(shape, dims):
                if dim < 0 and not sizes[-1 - dim]:
                    sizes[-1 - dim] = size
                if not size or size != (dim if dim >= 0 else sizes[-1 - dim]):
                    return None
        return sizes

    def call(
        self, leaves: Sequence[Any], sizes: Sequence[int], key: Sequence[float] | None = None
    ) -> tuple[Any, str | None]:
        """The result and the new state; or else why only the function itself can give them."""
        columns = [_array(leaf)[None] for leaf in leaves]
        if self.draws:
            pieces = key or [*torch.randint(2**KEY_BITS, (3,), device="cpu").tolist(), 0]
            columns.append(np.array([pieces], np.float32))
        batch = Batch(np.array([sizes], np.int64), columns)
        outputs, faults = self.engine.run(lambda placement: placement.engine.forward(batch))
        if faults:
            return None, reason_of(faults[0])
        results = []
        for output, (kind, dtype, device) in zip(outputs, self._outputs):
            tensor = torch.from_numpy(output[0][...] if output[0].ndim else np.array(output[0]))
            if dtype is not torch.float32 or device.type != "cpu":
                tensor = (torch.view_as_complex(tensor) if dtype.is_complex else tensor).to(device, dtype)
            results.append(tensor if kind[0] == "tensor" else from_tensor(kind, tensor))
        return unflatten(self._result, iter(results)), None
