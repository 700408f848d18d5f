"""Chooses where a plan runs."""

from __future__ import annotations

import gc
import importlib.util
import os
import re
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from .._backends import native, resident
from .._backends.interface import Batch, Column, Decoded, Engine, Fault, Request
from .._checks import count, one_of
from .._oom import is_out_of_memory
from .._plan.graph import Plan
from .._torch import has_torch, require_torch
from .cost import estimate

if TYPE_CHECKING:
    from .._backends.cuda.resident import Resident

T = TypeVar("T")
_PRECISIONS = ("float32", "bfloat16", "bfloat16_dot", "float16", "int8")
_MOST_THREADS = 1024
OUT_OF_MEMORY = "the GPU ran out of memory; running on the CPU until to('cuda')"


@dataclass
class Options:
    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    precision: str = "float32"
    strict: bool = False
    # The request by which device="auto" chooses: the example's, where that is known.
    expected_rows: int = 1
    expected_lengths: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.device = str(self.device)  # a torch.device will do
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {self.device!r}")
        one_of("backend", self.backend, ("auto", "torch"))
        one_of("precision", self.precision, _PRECISIONS)
        if self.threads is not None:
            self.threads = count("threads", self.threads)
            if self.threads > _MOST_THREADS:
                raise ValueError(f"threads must be at most {_MOST_THREADS}, not {self.threads}")


class GpuFailure(Exception):
    """The resident kernel that helps the native engine could not run. It holds the reason for leaving it."""


@dataclass(eq=False)
class Placement:
    engine: Engine
    device: str
    fallback_reasons: list[str] = field(default_factory=list)  # how it falls short of what was asked for
    choice: str | None = None  # why device="auto" came here
    resident: Resident | None = None  # takes the whole requests that it can off an engine on the CPU

    def __post_init__(self) -> None:
        self.is_gpu = self.device != "cpu" and self.resident is None  # of the engine
        self.chunk_rows = resident.MOST_ROWS if self.is_gpu else 256
        # What states and streams keep on this GPU lives here, so that leaving the GPU frees all of it.
        self.held: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._others: dict[int, tuple[Plan, Engine]] = {}

    def describe(self) -> list[str]:
        helped = [f"{self.resident.describe()}; the rest stays on the CPU"] if self.resident else []
        return [*self.engine.describe(), *helped, *filter(None, [self.choice])]

    def forward(self, batch: Batch) -> tuple[list[Column], list[Fault]]:
        outputs = _helped(self.resident.forward, batch) if self.resident else None
        return self.engine.forward(batch) if outputs is None else (outputs, [])

    def generate(self, batch: Batch, request: Request) -> Decoded:
        decoded = _helped(self.resident.generate, batch, request) if self.resident else None
        return decoded or self.engine.generate(batch, request)

    def engine_for(self, plan: Plan, options: Options) -> Engine:
        """For another form of the model, in the same place."""
        if id(plan) not in self._others:
            other = on_gpu(plan, self.device, options) if self.is_gpu else on_cpu(plan, options)
            self._others[id(plan)] = plan, other.engine
        return self._others[id(plan)][1]


def _cannot_be_used(error: RuntimeError) -> str:
    return "the GPU cannot be used: " + str(error).strip().partition("\n")[0]


def _helped(work: Callable[..., T], *arguments: Any) -> T:
    try:
        return work(*arguments)
    except RuntimeError as error:  # as after a fork
        reason = OUT_OF_MEMORY if is_out_of_memory(error) else f"{_cannot_be_used(error)}; running on the CPU"
    raise GpuFailure(reason)


def has_cuda_extension() -> bool:
    return importlib.util.find_spec("bigru_rt._cuda") is not None


def count_gpus() -> int:
    # Without a driver there is no reason to spend seconds on importing torch.
    if "torch" not in sys.modules and not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
        return 0
    if not has_torch():
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def release_gpu_memory() -> None:
    gc.collect()
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def _in_pytorch(plan: Plan, device: str, precision: str) -> Engine:
    require_torch("backend='torch'")
    from .._backends.pytorch import TorchEngine

    return TorchEngine(plan, device, precision)


def on_cpu(plan: Plan, options: Options) -> Placement:
    if options.backend == "torch":
        return Placement(_in_pytorch(plan, "cpu", options.precision), "cpu")
    if reason := native.unavailable_reason():
        require_torch(f"{reason}; running without it")
        return Placement(
            _in_pytorch(plan, "cpu", options.precision), "cpu", [f"{reason}; running in pure PyTorch"]
        )
    precision, fallback_reasons = options.precision, []
    if precision == "float16":
        precision, fallback_reasons = "float32", ["float16 weights need a GPU; using float32"]
    return Placement(
        native.NativeEngine(plan, options.threads or native.default_threads(), precision),
        "cpu",
        fallback_reasons,
    )


def on_gpu(plan: Plan, device: str, options: Options) -> Placement:
    if options.backend == "torch":
        return Placement(_in_pytorch(plan, device, options.precision), device)
    from .._backends.cuda import CudaEngine

    engine = CudaEngine(plan, device, options.precision)
    return Placement(engine, device, list(engine.fallback_reasons))


def place(plan: Plan, options: Options) -> Placement:
    if options.device != "auto":
        return _on_device(plan, options.device, options)
    if options.backend == "torch" or native.unavailable_reason() or options.precision == "float16":
        placement = _on_device(plan, "cuda" if count_gpus() else "cpu", options)
        reason = "the native engine cannot do what was asked for, so it takes a GPU if there is one"
    else:
        placement, reason = _by_cost(plan, options)
    placement.choice = f"device='auto' chose the {'CPU' if placement.device == 'cpu' else 'GPU'}: {reason}"
    return placement


def _is_resident(plan: Plan) -> bool:
    try:
        resident.lower(plan)
    except resident.Unsupported:
        return False
    return True


def _with_resident(plan: Plan, options: Options) -> Placement:
    from .._backends.cuda import resident_kernel

    kernel = resident_kernel(plan, options.precision)
    return Placement(on_cpu(plan, options).engine, "cuda", resident=kernel)


def _by_cost(plan: Plan, options: Options) -> tuple[Placement, str]:
    """It looks for a GPU only if it would take one. Streams go there only if they too are clearly faster."""
    threads = options.threads or native.default_threads()
    cost = estimate(plan, options.expected_rows, options.expected_lengths, threads, options.precision)
    only_whole = (
        cost.beats_cpu(cost.resident_seconds)
        and not cost.beats_cpu(cost.stream_seconds)
        and _is_resident(plan)
    )
    if not (only_whole or cost.beats_cpu(cost.graph_seconds)):
        obstacle = "a GPU would not clearly be faster"
    elif not has_cuda_extension():
        obstacle = "bigru_rt was built without its CUDA extension"
    elif not count_gpus():
        obstacle = "there is no GPU"
    else:
        try:
            placement = _with_resident(plan, options) if only_whole else _on_device(plan, "cuda", options)
            if not (placement.is_gpu and placement.fallback_reasons):
                return placement, str(cost)
            obstacle = placement.fallback_reasons[0]  # the estimate counts on every kernel
        except RuntimeError as error:  # as after a fork, or with a driver that is too old
            obstacle = _cannot_be_used(error)
    return on_cpu(plan, options), f"{obstacle}; {cost}"


def _on_device(plan: Plan, device: str, options: Options) -> Placement:
    if device == "cpu":
        return on_cpu(plan, options)
    if count_gpus() <= int(device.partition(":")[2] or 0):
        cause = f"there is no CUDA device {device!r}" if has_torch() else "a GPU needs PyTorch"
        return on_cpu_because(f"{cause}; running on the CPU", plan, options)
    try:
        return on_gpu(plan, device, options)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    release_gpu_memory()  # out here, the traceback no longer holds the half-built engine
    return on_cpu_because(OUT_OF_MEMORY, plan, options)


def on_cpu_because(reason: str, plan: Plan, options: Options) -> Placement:
    placement = on_cpu(plan, options)
    placement.fallback_reasons.insert(0, reason)
    return placement
