"""What a request would cost on the native engine and on a GPU, from the plan alone.

Asking about the GPU would take seconds and make a CUDA context, so one set of figures stands for all.
They are rounded from measurements on an H100 and its host, and from the tables of docs/performance.md.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._backends.interface import MOST_GRAPHED_POSITIONS
from .._plan.definitions import Kind
from .._plan.graph import Node, Plan, body_of
from .._plan.ops import Loop
from .._plan.sizes import Dim, evaluate, product

USUAL_LENGTH, USUAL_TOKENS = 32, 32
CLEAR_WIN = 1.5  # times as fast

CORE_FLOPS, THREAD_SCALING = 100e9, 0.85  # n threads work as fast as n ** THREAD_SCALING would
CORE_CACHE_BYTES, CACHE_BANDWIDTH = 1.25e6, 70e9
MEMORY_BANDWIDTH, THREADS_TO_FILL_IT = 20e9, 4  # for each core
HAND_OVER_SECONDS, FEWEST_DIVIDED_BYTES = 0.7e-6, 256e3  # of an operation, for each doubling of the threads

GPU_FLOPS, GPU_BANDWIDTH, BUS_BANDWIDTH = 15e12, 2.8e12, 5e9
RESIDENT_REQUEST_SECONDS, RESIDENT_OPERATION_SECONDS = 60e-6, 0.9e-6
GRAPH_REQUEST_SECONDS, GRAPH_ROW_SECONDS = 500e-6, 40e-6  # Python, copies and waits
GRAPH_LAUNCH_SECONDS, PYTHON_LAUNCH_SECONDS = 3e-6, 30e-6
STREAM_STEP_SECONDS, STREAM_ROW_SECONDS = 200e-6, 12e-6  # more than a step takes within a whole request
SAMPLER_LAUNCHES = 4  # it is one, but a long one

_CPU_BYTES_A_WEIGHT = {"bfloat16": 2, "bfloat16_dot": 2, "int8": 1}
_GPU_BYTES_A_WEIGHT = {"bfloat16": 2, "bfloat16_dot": 2, "float16": 2}
_FEWEST_SCREENED = 2**17


class Pass(NamedTuple):
    """Work that reads its weights once for all rows, and is repeated `turns` times."""

    turns: int
    weights: int
    flops: float  # in each turn, for one row
    launches: int


class Estimate(NamedTuple):
    request: str  # in words
    weight_bytes: float
    flops: float
    cpu_seconds: float
    graph_seconds: float
    stream_seconds: float  # in the graphs too, but read a token at a time
    resident_seconds: float  # if that kernel takes the plan

    def beats_cpu(self, seconds: float) -> bool:
        return CLEAR_WIN * seconds < self.cpu_seconds

    def __str__(self) -> str:
        return (
            f"{self.request} reads {self.weight_bytes / 1e6:,.1f} MB of weights for {self.flops / 1e6:,.1f} "
            f"MFLOP, which is estimated at {self.cpu_seconds * 1e3:,.2f} ms on the CPU, and on a GPU at "
            f"{self.resident_seconds * 1e3:,.2f} ms in the resident kernel or "
            f"{self.graph_seconds * 1e3:,.2f} ms in graphs"
        )


@dataclass
class _Sizes:
    symbols: Sequence[int]

    def of(self, dim: Dim) -> int:
        with contextlib.suppress(ArithmeticError):
            return max(evaluate(dim, self.symbols), 0)
        return 0

    def elements(self, nodes: Iterable[Node]) -> int:
        return sum(self.of(product(node.shape)) for node in nodes)

    def passes(self, nodes: Iterable[Node], turns: int) -> Iterator[Pass]:
        """One for each loop among the nodes, and last one for the rest."""
        weights = flops = launches = 0
        for node in nodes:
            matrices = self.elements(x for k, x in enumerate(node.inputs) if k in node.definition.matrices)
            own_flops = 2 * self.of(node.definition.multiply_adds(node))
            if node.op == "scan":
                yield from self.passes(body_of(node), turns * self.of(Loop.of(node).length))
            elif node.op == "recurrent_sequence":
                length = self.of(node.shape[-2])
                yield Pass(turns * length, matrices, own_flops / max(length, 1), 1)
            elif node.kind in (Kind.COMPUTE, Kind.EFFECT):
                weights, launches = weights + matrices, launches + 1
                flops += own_flops + self.elements([node])
        yield Pass(turns, weights, flops, launches)


def _cpu_seconds(weight_bytes: float, flops: float, operations: int, threads: int) -> float:
    cores = threads**THREAD_SCALING
    cached = min(weight_bytes, CORE_CACHE_BYTES * threads)
    memory_bandwidth = MEMORY_BANDWIDTH * min(threads, THREADS_TO_FILL_IT)
    reading = cached / (CACHE_BANDWIDTH * cores) + (weight_bytes - cached) / memory_bandwidth
    hand_overs = operations * math.log2(threads) * (weight_bytes >= FEWEST_DIVIDED_BYTES)
    return max(reading, flops / (CORE_FLOPS * cores)) + hand_overs * HAND_OVER_SECONDS


def _launch_seconds(nodes: Iterable[Node]) -> float:
    needs_host = any(node.definition.needs_host(node) for node in nodes)
    return PYTHON_LAUNCH_SECONDS if needs_host else GRAPH_LAUNCH_SECONDS


def estimate(plan: Plan, rows: int, lengths: Sequence[int], threads: int, precision: str) -> Estimate:
    """`lengths` are the first of the plan's symbols. The others are taken to be as long as the longest."""
    longest = max(lengths, default=USUAL_LENGTH)
    sizes = _Sizes([*lengths, *[longest] * (plan.symbols - len(lengths))])
    cpu_width, gpu_width = (widths.get(precision, 4) for widths in (_CPU_BYTES_A_WEIGHT, _GPU_BYTES_A_WEIGHT))
    request = f"a request of {rows} row{'s' * (rows != 1)}" + f" of length {longest}" * bool(plan.symbols)

    # Each pass with the bytes of its weights on the CPU, and the time of a launch on a GPU.
    is_graphed = rows * longest <= MOST_GRAPHED_POSITIONS
    launch = _launch_seconds(plan.start_nodes) if is_graphed else PYTHON_LAUNCH_SECONDS
    work = [(each, each.weights * cpu_width, launch) for each in sizes.passes(plan.start_nodes, 1)]
    moved = sizes.elements(plan.inputs if plan.step else (*plan.inputs, *plan.outputs))
    if plan.step:
        nodes, output = plan.step_nodes(plan.step.roots), plan.step.ranking
        *loops, step = sizes.passes(nodes, USUAL_TOKENS)
        output_weights = sizes.elements(output.inputs[1:2]) if output.op == "linear" else 0
        spared = output_weights * (cpu_width - 1) if output_weights >= _FEWEST_SCREENED else 0  # by screening
        launch = _launch_seconds(nodes)
        work += [(each, each.weights * cpu_width, launch) for each in loops]
        work.append((step, step.weights * cpu_width - spared, launch))
        request += f", with {USUAL_TOKENS} new tokens,"

    tokens = USUAL_TOKENS if plan.step else 0
    all_bytes = all_flops = cpu = 0.0
    on_gpu, operations = 4 * rows * moved / BUS_BANDWIDTH, tokens * SAMPLER_LAUNCHES
    launching = operations * GRAPH_LAUNCH_SECONDS
    for (turns, weights, row_flops, launches), cpu_bytes, launch in work:
        flops = rows * row_flops
        all_bytes, all_flops = all_bytes + turns * cpu_bytes, all_flops + turns * flops
        cpu += turns * _cpu_seconds(cpu_bytes, flops, launches, threads)
        on_gpu += turns * max(weights * gpu_width / GPU_BANDWIDTH, flops / GPU_FLOPS)
        operations, launching = operations + turns * launches, launching + turns * launches * launch
    graphs = on_gpu + launching + GRAPH_REQUEST_SECONDS + rows * GRAPH_ROW_SECONDS * bool(tokens)
    resident = on_gpu + operations * RESIDENT_OPERATION_SECONDS + RESIDENT_REQUEST_SECONDS
    stream = graphs + tokens * (STREAM_STEP_SECONDS + rows * STREAM_ROW_SECONDS)
    return Estimate(request, all_bytes, all_flops, cpu, graphs, stream, resident)
