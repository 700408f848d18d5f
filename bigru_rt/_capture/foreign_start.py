"""A start that cannot be recorded runs in PyTorch, as one host call, and the steps stay native."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor, nn

from .._nests import leaves
from .._plan.sizes import symbol
from . import host_calls
from .aliases import to_array
from .probes import Prober
from .recorder import Recorder
from .subjects import StartAndStep
from .trace import Unsupported

LABEL = "the model's start"


class ForeignStart(StartAndStep):
    def __init__(self, subject: StartAndStep, prober: Prober) -> None:
        vars(self).update(vars(subject))
        self._prober = prober

    def _start_and_collect(self, row: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """The state, and every tensor that the start made or changed, on the modules too."""
        before = {id(x): (x, x.clone()) for _, x in self.world.leaves() if type(x) is Tensor}
        state = self.functions[0](*row)
        found = [leaf for _, leaf in (*leaves(state, "", objects=True), *self.world.leaves())]
        tensors = {id(x): x for x in found if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)}
        return state, [x for key, x in tensors.items() if key not in before or not x.equal(before[key][1])]

    def _started(self, recorder: Recorder, row: list[Tensor]) -> Any:
        operands = [recorder.node_of(x) for x in row]
        places = [
            host_calls.Operand(k, n.shape, x.dtype, x.device) for k, (n, x) in enumerate(zip(operands, row))
        ]
        state, tensors = self._start_and_collect([x.clone() for x in row])
        recorded = self.python_values(state)

        def start(*inputs: Tensor) -> list[Tensor]:
            with self.world.entered(self.world.fresh()):
                state, tensors = self._start_and_collect(list(inputs))
                if self.python_values(state) != recorded:
                    raise ValueError("the start leaves other Python values than when it was recorded")
                return tensors

        call = host_calls.HostCall(start, places, start)
        sizes = recorder.trace.symbols
        seen = [(sizes, [to_array(x).shape for x in tensors])]
        for extra in (1, 2, 7, 12) if sizes else ():
            probe = self._prober.at([n + extra * (k + 1) for k, n in enumerate(sizes)])
            with contextlib.suppress(Exception):
                seen.append((list(probe.sizes), [to_array(x).shape for x in start(*probe.row)]))
        if not tensors:
            raise Unsupported("the start makes no tensor")
        shapes = host_calls.infer_shapes(seen, [symbol(k) for k in range(len(sizes))])
        for tensor, node in zip(tensors, host_calls.host_nodes(call, operands, shapes, LABEL)):
            recorder.give(tensor, node)
        return state
