"""ONNX Runtime and OpenVINO, set up for latency and with their telemetry off. Neither needs torch."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ._job import Job, Request, Runner
from ._peer_loop import Stepper

Graph = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class Graphs(NamedTuple):
    start: Path
    step: Path | None = None  # (token, *state) -> (logits, *the carried part of the state)
    carried: tuple[int, ...] = ()


class GraphRunner(Stepper):
    def __init__(self, graphs: Graphs, load: Callable[[Path], Graph]) -> None:
        super().__init__()
        self._start, self._carried = load(graphs.start), graphs.carried
        self._step = load(graphs.step) if graphs.step else None

    def start(self, inputs: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        return list(self._start(inputs))

    def step(self, tokens: np.ndarray, state: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        assert self._step is not None
        logits, *changed = self._step((tokens, *state))
        for place, value in zip(self._carried, changed):
            state[place] = value
        return logits, state


class LoopGraphs(NamedTuple):
    """(*inputs, prefix [tokens, rows], the number of new tokens) -> the new tokens [steps, rows]"""

    greedy: Path
    sampling: Path  # with the job's settings


class LoopRunner:
    """It cannot stream."""

    def __init__(self, graphs: LoopGraphs, load: Callable[[Path], Graph]) -> None:
        self._graphs, self._load = graphs, functools.cache(load)

    def activate(self) -> None:
        pass

    def run(self, job: Job, request: Request) -> np.ndarray:
        graph = self._load(self._graphs.sampling if job.sampling else self._graphs.greedy)
        return graph((*request.inputs, np.array(job.prefix(request)), np.array(job.new_tokens)))[0].T


def argument_of(name: str) -> int:
    """Which argument an input is. The exporter drops those that a graph does not read."""
    return int(name.removeprefix("input_").partition(".")[0])


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _onnxruntime_loader(threads: int) -> Callable[[Path], Graph]:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures arrive as exceptions

    def load(path: Path) -> Graph:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        places = [(each.name, argument_of(each.name)) for each in session.get_inputs()]
        outputs = [each.name for each in session.get_outputs()]
        return lambda given: session.run(outputs, {name: given[k] for name, k in places})

    return load


@functools.cache
def _openvino_core() -> Any:
    """One for the process: freeing several out of order can leave a freed signal stack in place."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # without it, OpenVINO reports nothing
    import openvino

    return openvino.Core()


def _openvino_loader(threads: int, precision: str = "f32") -> Callable[[Path], Graph]:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,  # its default is bfloat16 where the processor has it
        "ENABLE_CPU_PINNING": False,  # pinning would also bind the thread that times the other engines
    }
    core = _openvino_core()

    def load(path: Path) -> Graph:
        model = core.compile_model(str(path), "CPU", settings)
        places = [argument_of(next(n for n in each.names if n.startswith("input_"))) for each in model.inputs]
        request = model.create_infer_request()
        return lambda given: request.infer([given[k] for k in places], share_inputs=True).to_tuple()

    return load


LOADERS = {"onnxruntime": _onnxruntime_loader, "openvino": _openvino_loader}


def open_onnxruntime(graphs: Graphs | LoopGraphs, threads: int) -> Runner:
    load = _onnxruntime_loader(threads)
    return LoopRunner(graphs, load) if isinstance(graphs, LoopGraphs) else GraphRunner(graphs, load)


def open_openvino(graphs: Graphs, threads: int, precision: str = "f32") -> GraphRunner:
    return GraphRunner(graphs, _openvino_loader(threads, precision))
