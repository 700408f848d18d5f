"""A model as ONNX graphs with static shapes, which is how the peers run fastest."""

from __future__ import annotations

import logging
import os
import platform
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._nests import map_nest
from .._runtime import native_facts
from ._eager import as_logits, modules_of, start_of, tensors_in
from ._graph_peers import Graphs, import_onnxruntime
from ._job import Job
from ._stdout import stdout_to


class _Function(nn.Module):
    """The exporter takes a module, and finds the weights among its children."""

    def __init__(self, function: Callable[..., Any], modules: list[nn.Module]) -> None:
        super().__init__()
        self.function, self.used = function, nn.ModuleList(modules)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


def written(
    path: Path, function: Callable[..., Any], modules: list[nn.Module], example: Sequence[Tensor]
) -> Path:
    module, names = _Function(function, modules).eval(), [f"input_{k}" for k in range(len(example))]
    # A failed export prints its whole graph.
    with warnings.catch_warnings(action="ignore"), open(os.devnull, "w") as sink, stdout_to(sink.fileno()):
        # The tracing exporter keeps ONNX's fused GRU operator, and takes a fraction of a second.
        torch.onnx.export(module, tuple(example), str(path), input_names=names, dynamo=False)
    return path


class Exporter:
    """A model's start and step as functions of flat tensors. Use it without gradients."""

    def __init__(self, pieces: dict[str, Any], job: Job, folder: Path) -> None:
        request = job.requests[0]
        self._pieces, self._folder = pieces, folder
        self._modules = modules_of(pieces, request.row(0).inputs)
        self.inputs = [torch.tensor(x) for x in request.inputs]
        if not job.new_tokens:
            return
        self._nest, self.token = start_of(pieces)(*self.inputs), torch.from_numpy(job.prefix(request)[0])
        before = tensors_in(self._nest)
        self.state = [x.clone() for x in before]
        _, *after = self._whole_step(self.token, *self.state)
        if [x.shape for x in after] != [x.shape for x in before]:
            raise ValueError("the state changes its shape from step to step")
        # What a step hands on untouched, such as the encoder's output, is not copied out of the graph.
        self.carried = tuple(
            k for k, x in enumerate(after) if x is not self.state[k] or not x.equal(before[k])
        )

    def start(self, *inputs: Tensor) -> list[Tensor]:
        return tensors_in(start_of(self._pieces)(*inputs))

    def _whole_step(self, token: Tensor, *state: Tensor) -> list[Tensor]:
        given = iter(state)
        nest = map_nest(self._nest, lambda x: next(given) if isinstance(x, Tensor) else x, _Forgetful(), True)
        scores, after = self._pieces["step"](token, nest)
        return [as_logits(self._pieces, scores), *tensors_in(after)]

    def step(self, token: Tensor, *state: Tensor) -> list[Tensor]:
        """The logits, and the carried part of the state."""
        logits, *after = self._whole_step(token, *state)
        return [logits, *(after[k] for k in self.carried)]

    def written(self, name: str, function: Callable[..., Any], example: Sequence[Tensor]) -> Path:
        return written(self._folder / f"{name}.onnx", function, self._modules, example)


def export(pieces: dict[str, Any], job: Job, folder: Path) -> Graphs:
    with torch.no_grad():
        exporter = Exporter(pieces, job, folder)
        start = exporter.written("start", exporter.start, exporter.inputs)
        if not job.new_tokens:
            return Graphs(start)
        step = exporter.written("step", exporter.step, [exporter.token, *exporter.state])
        return Graphs(start, step, exporter.carried)


class _Forgetful(dict[int, Any]):
    """A memo that keeps nothing, since a tensor that a state holds twice is two inputs of the graph."""

    def __setitem__(self, key: int, value: Any) -> None:
        pass


def quantised(graphs: Graphs) -> tuple[Graphs, set[str]]:
    """ONNX Runtime's dynamic int8 form of the matrix products, and the operators that it ends up with."""
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    operators: set[str] = set()
    # Without VNNI, its products of full-range weights saturate, and about half of the tokens come out wrong.
    has_vnni = "avx512_vnni" in native_facts()["instruction_sets"]
    saturates = platform.machine() == "x86_64" and not has_vnni

    def converted(path: Path) -> Path:
        target = path.with_suffix(".int8.onnx")
        quantize_dynamic(
            path, target, ["MatMul"], per_channel=True, reduce_range=saturates, weight_type=QuantType.QInt8
        )
        operators.update(node.op_type for node in onnx.load(target).graph.node)
        return target

    logging.disable(logging.WARNING)  # it gives advice through the root logger
    try:
        return Graphs(
            converted(graphs.start), graphs.step and converted(graphs.step), graphs.carried
        ), operators
    finally:
        logging.disable(logging.NOTSET)
