"""All that touches a real GPU. The tests put stand-ins for `torch.cuda` and the extension in their place."""

from __future__ import annotations

import functools
import gc
import importlib
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..resident import Machine
from .arguments import Field, packed
from .other_threads import OtherThreads

T = TypeVar("T")
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


def _extension() -> ModuleType:
    try:
        return importlib.import_module("bigru_rt._cuda")
    except ModuleNotFoundError:
        raise ImportError("bigru_rt was built without its CUDA extension; reinstall it with nvcc") from None


def cuda_info() -> dict[str, Any]:
    """`cuda_built`, `devices` and `triton` (its version, or None). It needs no driver."""
    info: dict[str, Any] = {"cuda_built": False, "devices": [], "triton": None}
    with suppress(ImportError):
        info["cuda_built"] = _extension() is not None
    with suppress(ImportError):
        info["triton"] = importlib.import_module("triton").__version__
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        found = torch.cuda.get_device_properties(index)
        details = {"capability": f"{found.major}.{found.minor}", "memory_bytes": found.total_memory}
        info["devices"].append({"index": index, "name": found.name, **details})
    return info


class Gpu:
    """Work goes to torch's current stream, and memory comes from torch's allocator."""

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        self.device, self._cuda = device, cuda
        self.verdicts: dict[str, str | None] = {}  # of the self-check: why each kernel failed, or None
        self.other_threads = OtherThreads()
        self._capture_stream: torch.cuda.Stream | None = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._lock, self._depth = threading.RLock(), 0
        properties = cuda.get_device_properties(device)
        self.name, self.memory_bytes = f"{device} ({properties.name})", properties.total_memory
        self._properties = properties

    def extension(self) -> Any:
        return _extension()

    def launch(self, kernel: str, *fields: Field) -> None:
        with self._cuda.device(self.device):
            stream = self._cuda.current_stream().cuda_stream
            self.extension().launch(kernel, packed(fields, self.device), stream)

    @functools.cached_property
    def machine(self) -> Machine:
        with self._cuda.device(self.device):
            shared_bytes = self.extension().allow_shared_memory()
        return Machine(self._properties.multi_processor_count, shared_bytes, self._properties.L2_cache_size)

    @functools.cached_property
    def run_resident(self) -> Callable[[bytes], None]:
        """Launches the resident kernel and waits for it, on a stream of its own."""
        extension, index = self.extension(), self.device.index
        with self._cuda.device(self.device):
            stream = extension.create_stream()
        return lambda arguments: extension.launch_and_wait("resident", arguments, stream, index)

    def device_memory(self, floats: int) -> Tensor:
        """Any stream may use it at once."""
        memory = torch.empty(floats, dtype=torch.float32, device=self.device)
        self.synchronize()  # torch's may still be at work on what it has handed over
        return memory

    def host_memory(self, floats: int) -> Tensor:
        """Kernels can read and write it, at the same address."""
        return torch.empty(floats, dtype=torch.float32, device="cpu", pin_memory=True)

    def attention(self, *operands: Any) -> Tensor:
        with self._cuda.device(self.device):
            return importlib.import_module("bigru_rt.kernels.attention").attention(*operands)

    def synchronize(self) -> None:
        self._cuda.current_stream(self.device).synchronize()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Lends the device's graphs to one thread. They have fixed buffers and share their scratch memory."""
        with self._lock:
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self.synchronize()  # the next borrower may be on another stream

    def capture(self, body: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that replays `body`, and tensors that hold its results until any graph's next replay.

        Nothing runs now. `body` must have run before, so that its kernels are compiled and loaded.
        """
        cuda = self._cuda
        with _CAPTURING, cuda.device(self.device):
            # Not one of torch's few streams: whoever else had been given it would have their work captured.
            stream = self._capture_stream or cuda.ExternalStream(self.extension().create_stream())
            self._capture_stream, callers = stream, cuda.current_stream()
            stream.wait_stream(callers)  # this also gives a new thread the context that cuBLAS wants
            cuda.current_blas_handle()  # each thread has its own, and a capture cannot make one
            with cuda.stream(stream):
                graph, result = self._record(body)
            callers.wait_stream(stream)
            self._graphs.add(graph)
            return graph.replay, result

    def _record(self, body: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """Unlike `torch.cuda.graph`, this neither waits for the whole device nor empties torch's cache.

        When a graph dies, torch frees its stream's cuBLAS workspace, which the others still use. So only
        captures use the stream, which puts the workspace in their pool, and all share one pool, which keeps
        its memory until the last of them has died.
        """
        sibling = next(iter(self._graphs), None)
        was_collecting = gc.isenabled()
        gc.disable()  # collecting some other graph would break the capture
        try:
            # The generator state that torch makes here must stay usable outside inference mode.
            with torch.inference_mode(False):
                graph = self._cuda.CUDAGraph()
                pool = None if sibling is None else sibling.pool()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = body()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                graph.reset()  # now, while no later graph can have come to rely on its pool
                raise
            graph.capture_end()
            return graph, result
        finally:
            if was_collecting:
                gc.enable()


_GPUS: dict[int, Gpu] = {}  # they hold no device memory


def gpu_for(device: str | torch.device) -> Gpu:
    chosen = torch.device(device)
    if chosen.type != "cuda":
        raise ValueError(f"{chosen} is not a CUDA device")
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    return _GPUS.get(index) or _GPUS.setdefault(index, Gpu(torch.device("cuda", index)))
