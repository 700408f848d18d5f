"""A start that cannot be recorded runs in PyTorch, as one host call, and the steps stay native."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor, nn

from .._nests import leaves
from .._plan.sizes import symbol
from . import host_calls
from .arguments import to_array
from .probes import Prober
from .recorder import Recorder
from .sandbox import ModelCopy, inference
from .trace import Unsupported
from .user_model import StartAndStep, python_values

LABEL = "the model's start"


def _start_and_collect(model: ModelCopy, row: list[Tensor]) -> tuple[Any, list[Tensor], list[Any]]:
    """The state, every tensor that the start made or changed, and the Python values that it left."""
    survey = model.survey()
    before = {id(x): (x, x.clone()) for _, x in survey.leaves() if type(x) is Tensor}
    state = model.functions[0](*row)
    found = [leaf for _, leaf in (*leaves(state, "", objects=True), *survey.leaves())]
    tensors = {id(x): x for x in found if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)}
    made = [x for key, x in tensors.items() if key not in before or not x.equal(before[key][1])]
    return state, made, [(path, value) for (_, path), value in python_values(survey, state).items()]


class ForeignStart(StartAndStep):
    def __init__(self, decoder: StartAndStep, prober: Prober) -> None:
        vars(self).update(vars(decoder))
        self._prober = prober

    def _started(self, recorder: Recorder, row: list[Tensor]) -> Any:
        operands = [recorder.node_of(x) for x in row]
        places = [
            host_calls.Operand(k, n.shape, x.dtype, x.device) for k, (n, x) in enumerate(zip(operands, row))
        ]
        state, tensors, recorded = _start_and_collect(recorder.model, [x.clone() for x in row])

        def start(*inputs: Tensor) -> list[Tensor]:
            with inference():
                _, tensors, values = _start_and_collect(self.sandbox.fresh(), list(inputs))
            if sorted(map(repr, values)) != sorted(map(repr, recorded)):
                raise ValueError("the start leaves other Python values than when it was recorded")
            return tensors

        call = host_calls.HostCall(start, places, start)
        sizes = recorder.trace.symbols
        seen = [(sizes, [to_array(x).shape for x in tensors])]
        for extra in (1, 2, 7, 12) if sizes else ():
            probe = self._prober.at([n + extra * (k + 1) for k, n in enumerate(sizes)])
            with contextlib.suppress(Exception):
                seen.append(
                    (list(probe.sizes), [to_array(x).shape for x in start(*self.arguments(probe.row))])
                )
        if not tensors:
            raise Unsupported("the start makes no tensor")
        shapes = host_calls.infer_shapes(seen, [symbol(k) for k in range(len(sizes))])
        for tensor, node in zip(tensors, host_calls.host_nodes(call, operands, shapes, LABEL)):
            recorder.give(tensor, node)
        return state
