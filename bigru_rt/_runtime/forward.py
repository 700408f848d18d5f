"""A compiled forward pass."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._backends.interface import Batch, Cause, Column, Fault
from .._fallback.faults import raise_errors
from .._nests import leaves, map_nest
from .._plan import ops
from .._plan.sizes import symbols_in
from .._plan.streaming import NotCausal, holds_at
from .._signature import OutputSpec
from .arrays import like
from .compiled import Compiled
from .model import CompiledModel
from .streams.frames import as_frames, split_frames
from .streams.portable import PortableStream, PortableStreams


def typed(array: np.ndarray, spec: OutputSpec, device: Any) -> Any:
    if spec.dtype.startswith("complex") and array.dtype.kind != "c":
        array = array[..., 0] + 1j * array[..., 1]
    result = like(array.astype("float32" if spec.dtype == "bfloat16" else spec.dtype, copy=False), device)
    return (
        result.to(sys.modules["torch"].bfloat16)
        if spec.dtype == "bfloat16" and device is not None
        else result
    )


def each_row(output: Column, spec: OutputSpec, device: Any) -> Any:
    """The output with its rows first: a list if they differ in shape."""
    if isinstance(output, list):
        if len({row.shape for row in output}) > 1:
            return [each_row(row[None], spec, device)[0, ...] for row in output]
        output = np.stack(output)
    has_row_axis = not spec.adds_axis and output.shape[spec.axis + 1] == 1
    return typed(output.squeeze(spec.axis + 1) if has_row_axis else output, spec, device)


def _joined(output: Column, spec: OutputSpec, device: Any, is_batch_first: bool) -> Any:
    """The rows along the model's own batch axis, or a list of them if they differ in shape."""
    if is_batch_first:
        spec = replace(spec, axis=0, adds_axis=output[0].shape[:1] != (1,), block=0)
    if isinstance(output, list):
        if len({row.shape for row in output}) > 1:
            return each_row(output, spec, device)
        output = np.stack(output)
    shape, axis = output.shape[1:], spec.axis
    if spec.block and len(output) > 1:
        blocks = output.reshape(len(output), *shape[:axis], -1, spec.block, *shape[axis + 1 :])
        moved = np.ascontiguousarray(np.moveaxis(blocks, 0, axis + 1))
    else:
        moved = np.ascontiguousarray(np.moveaxis(output, 0, axis)) if axis else output
    if not spec.adds_axis:
        moved = moved.reshape(*shape[:axis], len(output) * shape[axis], *shape[axis + 1 :])
    return typed(moved, spec, device)


def assembled(model: CompiledModel, batch: Batch, outputs: Sequence[Column], device: Any) -> Any:
    def filled(leaf: Any) -> Any:
        if not isinstance(leaf, OutputSpec):
            return leaf
        return _joined(outputs[leaf.index], leaf, device, batch.is_batch_first)

    template = model.signature.outputs
    return (
        filled(template) if isinstance(template, OutputSpec) else map_nest(template, filled, {}, objects=True)
    )


def _no_rows(model: CompiledModel, batch: Batch) -> list[Column]:
    if model.plan is None:
        specs = [
            leaf for _, leaf in leaves(model.signature.outputs, "", True) if isinstance(leaf, OutputSpec)
        ]
        return [np.empty((0, *[1] * (1 + max(spec.axis for spec in specs))))] * len(specs)
    sizes = [1] * model.plan.symbols
    for spec, column in zip(model.signature.inputs, batch.columns):
        for dim, size in zip(spec.shape, np.shape(column)[1:]):
            for index in symbols_in(dim):
                sizes[index] = max(size, 1)
    return [np.empty((0, *(max(n, 0) for n in ops.concrete(x.shape, sizes)))) for x in model.plan.outputs]


def output_columns(model: CompiledModel, batch: Batch) -> list[Column]:
    return model.engine.forward(batch) if len(batch) else _no_rows(model, batch)


def forward(model: CompiledModel, batch: Batch, device: Any) -> Any:
    return assembled(model, batch, output_columns(model, batch), device)


class Forward(Compiled):
    """A model without decoding, from `compile_forward` or `load`."""

    def __call__(self, *inputs: Any, seed: Any = None) -> Any:
        """What the model returns. An output whose shape differs between rows is a list of rows.

        `seed` fixes the model's random draws, if it makes any.
        """
        model = self._model
        batch, device = model.read(inputs)
        if model.plan is None and seed is None and len(batch.symbols) == 1 and not batch.misfit:
            replay = model.engine.replay
            if inputs and replay is not None and replay.takes_as_given(inputs):
                return replay.forward_as_given(inputs)
        return forward(model, model.seeded(batch, seed), device)

    def warm_up(self, *inputs: Any) -> None:
        """Runs this batch once. On a GPU it also captures the graphs for any with fewer or shorter rows."""
        model = self._model
        batch = model.seeded(model.read(inputs)[0], 0)
        output_columns(model, batch)
        model.engine.warm_up(batch, None)

    def chunked(self) -> ChunkedForward:
        """Takes a long sequence piece by piece. For models that only look back, such as one-way GRUs."""
        return ChunkedForward(self._model)


class ChunkedForward:
    """The state between the chunks of one batch of sequences. A call that raises leaves it as it was."""

    def __init__(self, model: CompiledModel) -> None:
        try:
            self._model, self._streams = model, PortableStreams(model.frame_plan, model.engine)
        except NotCausal as error:
            raise ValueError(f"the model cannot be fed in chunks: {error}") from None
        if delay := model.frame_plan.timing.delay:
            raise ValueError(
                f"the model cannot be fed in chunks: it looks {delay} position(s) ahead. "
                "bigru_rt.compile_stream delays its output by that much"
            )
        self._rows: list[PortableStream] = []

    def feed(self, *inputs: Any) -> Any:
        """The model's outputs: those for each position cover this chunk, and the others all that was fed."""
        model, plan = self._model, self._streams.frames
        batch, device = model.read(inputs)
        if batch.misfit:
            raise ValueError(batch.misfit)
        if self._rows and len(self._rows) != len(batch):
            raise ValueError(f"this chunk has {len(batch)} rows, but the first had {len(self._rows)}")
        if not len(batch):
            return forward(model, batch, device)
        rows = [row.fork() for row in self._rows] or [self._streams.open() for _ in range(len(batch))]
        outputs, summaries, faults = self._streams.feed(rows, as_frames(batch.columns, plan), False)
        faults = faults or [
            Fault(number, Cause.GUARD, guard["reason"])
            for guard in plan.length_guards
            for fed, number in {row.fed: number for number, row in enumerate(rows)}.items()
            if not holds_at(guard, fed)
        ]
        raise_errors(faults, batch, model.signature, None, "that code cannot be fed in chunks")
        result = assembled(model, batch, split_frames(plan, outputs, summaries), device)
        self._rows = rows
        return result
