"""All that touches a real GPU. The tests put an emulated one in its place."""

from __future__ import annotations

import gc
import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .arguments import Field, packed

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

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.verdicts: dict[str, str | None] = {}  # of the self-check: why each kernel failed, or None
        self._capture_stream: torch.cuda.Stream | None = None
        self._lock, self._depth = threading.RLock(), 0

    @property
    def name(self) -> str:
        return f"{self.device} ({torch.cuda.get_device_name(self.device)})"

    def launch(self, kernel: str, *fields: Field) -> None:
        with torch.cuda.device(self.device):
            _extension().launch(kernel, packed(fields, self.device), torch.cuda.current_stream().cuda_stream)

    def attention(self, *operands: Any) -> Tensor:
        with torch.cuda.device(self.device):
            return importlib.import_module("bigru_rt.kernels.attention").attention(*operands)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def reserved_share(self) -> float:
        """The share of the device's memory that torch holds."""
        total = torch.cuda.get_device_properties(self.device).total_memory
        return torch.cuda.memory_reserved(self.device) / total

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Lends the device's graphs to one thread. They have fixed buffers and share cuBLAS's workspace."""
        with self._lock:
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self.synchronize()  # the next borrower may be on another stream

    def capture(self, body: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that replays `body`, and the tensors that each replay fills. `body` also runs once."""
        with _CAPTURING, torch.cuda.device(self.device):
            stream = self._capture_stream = self._capture_stream or torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                try:
                    body()  # loads kernels and makes cuBLAS's workspace, which a capture cannot do
                finally:
                    stream.synchronize()
                return _record(body)


def _record(body: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """Unlike `torch.cuda.graph`, this neither waits for the whole device nor empties torch's cache."""
    was_collecting = gc.isenabled()
    gc.disable()  # collecting some other graph would break the capture
    try:
        # The generator state that torch makes here must stay usable outside inference mode.
        with torch.inference_mode(False):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
        try:
            result = body()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
        return graph.replay, result
    finally:
        if was_collecting:
            gc.enable()


_GPUS: dict[int, Gpu] = {}  # they hold no device memory


def gpu_for(device: str | torch.device) -> Gpu:
    chosen = torch.device(device)
    if chosen.type != "cuda":
        raise ValueError(f"{chosen} is not a CUDA device")
    index = torch.cuda.current_device() if chosen.index is None else chosen.index
    return _GPUS.setdefault(index, Gpu(torch.device("cuda", index)))
