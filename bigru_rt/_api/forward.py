"""A compiled forward pass."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends.interface import Batch, Fault
from .._nests import leaves, map_nest
from .._plan import ops
from .._plan.causal import NotCausal, in_chunks
from .._plan.graph import Plan
from .._plan.optimise import optimise
from .._plan.sizes import symbols_in
from .._signature import OutputSpec
from .arrays import like
from .compiled import Compiled
from .core import Core
from .inputs import Inputs

Output = np.ndarray | list[np.ndarray]  # for each row, what the model gives a batch of that row alone


def _chunk_outputs(core: Core, inputs: Inputs) -> list[Output]:
    faults: list[Fault] = []
    if core.is_native(inputs):
        batch = inputs.batch()
        outputs, faults = core.run(lambda placement: placement.engine.forward(batch))
        if not faults:
            return outputs
        lost = core.rows_to_replay(faults, inputs).tolist()
        rows = [[output[k] for output in outputs] for k in range(len(inputs))]
    else:
        lost, rows = range(len(inputs)), [[] for _ in range(len(inputs))]
    assert core.replay is not None
    for k in lost:
        rows[k] = core.replay.forward(inputs, k)
    core.replayed(faults, inputs)
    return [list(column) for column in zip(*rows)]


def row_outputs(core: Core, inputs: Inputs) -> list[Output]:
    most = core.placement.chunk_rows if core.placement else len(inputs)
    if inputs.is_one_chunk(most):
        return _chunk_outputs(core, inputs)
    pieces = [_chunk_outputs(core, chunk) for _, chunk in inputs.chunks(most)]
    return [_concatenated(column) for column in zip(*pieces)]


def _concatenated(pieces: Sequence[Output]) -> Output:
    shapes = {piece.shape[1:] if isinstance(piece, np.ndarray) else None for piece in pieces}
    if len(shapes) == 1 and None not in shapes:
        return np.concatenate(pieces)
    return [row for piece in pieces for row in piece]


def _typed(array: np.ndarray, spec: OutputSpec, device: Any) -> Any:
    if spec.dtype.startswith("complex") and array.dtype.kind != "c":
        array = array[..., 0] + 1j * array[..., 1]
    result = like(array.astype("float32" if spec.dtype == "bfloat16" else spec.dtype, copy=False), device)
    return (
        result.to(sys.modules["torch"].bfloat16)
        if spec.dtype == "bfloat16" and device is not None
        else result
    )


def _joined(output: Output, spec: OutputSpec, device: Any) -> Any:
    """The rows along the model's own batch axis, or a list of them if they differ in shape."""
    if isinstance(output, list):
        if len({row.shape for row in output}) > 1:
            rows = (
                row if spec.adds_axis or row.shape[spec.axis] != 1 else row.squeeze(spec.axis)
                for row in output
            )
            return [_typed(row, spec, device) for row in rows]
        output = np.stack(output)
    moved = np.ascontiguousarray(np.moveaxis(output, 0, spec.axis)) if spec.axis else output
    if not spec.adds_axis:
        shape, axis = moved.shape, spec.axis
        moved = moved.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    return _typed(moved, spec, device)


def _assembled(core: Core, outputs: Sequence[Output], device: Any) -> Any:
    def filled(leaf: Any) -> Any:
        return _joined(outputs[leaf.index], leaf, device) if isinstance(leaf, OutputSpec) else leaf

    template = core.signature.outputs
    return (
        filled(template) if isinstance(template, OutputSpec) else map_nest(template, filled, {}, objects=True)
    )


def _no_rows(core: Core, inputs: Inputs) -> list[Output]:
    if core.plan is None:
        specs = [leaf for _, leaf in leaves(core.signature.outputs, "", True) if isinstance(leaf, OutputSpec)]
        return [np.empty((0, *[1] * (1 + max(spec.axis for spec in specs))))] * len(specs)
    sizes = [1] * core.plan.symbols
    for spec, column in zip(core.signature.inputs, inputs.columns):
        for dim, size in zip(spec.shape, np.shape(column)[1:]):
            for index in symbols_in(dim):
                sizes[index] = max(size, 1)
    return [np.empty((0, *(max(n, 0) for n in ops.concrete(x.shape, sizes)))) for x in core.plan.outputs]


class Forward(Compiled):
    """A model without decoding, from `compile_forward` or `load`."""

    _chunked: tuple[Core, Plan] | None = None  # a core, and its plan for chunks

    def __call__(self, *inputs: Any) -> Any:
        """What the model returns. An output whose shape differs between rows is a list of rows."""
        core = self._core
        given = core.inputs(inputs)
        return _assembled(
            core, row_outputs(core, given) if len(given) else _no_rows(core, given), given.device
        )

    def chunked(self) -> ChunkedForward:
        """Takes a long sequence piece by piece. For models that only look back, such as one-way GRUs."""
        core, known = self._core, self._chunked
        if known is None or known[0] is not core:
            try:
                if core.plain is None:
                    raise NotCausal("it runs in its own code")
                known = self._chunked = core, optimise(in_chunks(core.plain))
            except NotCausal as error:
                raise ValueError(f"the model cannot be fed in chunks: {error}") from None
        return ChunkedForward(*known)


class ChunkedForward:
    """The state between the chunks of one batch of sequences. A call that raises leaves it as it was."""

    def __init__(self, core: Core, plan: Plan) -> None:
        self._core, self._plan = core, plan
        self._carried: list[np.ndarray] | None = None

    def feed(self, *inputs: Any) -> Any:
        """The model's outputs: those for each position cover this chunk, and the others all that was fed."""
        core, plan, given = self._core, self._plan, self._core.inputs(inputs)
        if given.misfit:
            raise ValueError(given.misfit)
        if self._carried and len(self._carried[0]) != len(given):
            raise ValueError(f"this chunk has {len(given)} rows, but the first had {len(self._carried[0])}")
        if not len(given):
            return _assembled(core, _no_rows(core, given), given.device)
        states = plan.inputs[len(inputs) :]
        carried = self._carried or [np.zeros((len(given), *ops.concrete(x.shape, ())), "f") for x in states]
        batch = Batch(given.symbols, [*given.batch().columns, *carried])
        outputs, faults = core.run(lambda placement: placement.engine_for(plan, core.options).forward(batch))
        core.rows_to_replay(faults, given, refusal="that code cannot be fed in chunks")
        result = _assembled(core, outputs, given.device)
        self._carried = [np.array(output, np.float32) for output in outputs[-len(states) :]]
        return result
