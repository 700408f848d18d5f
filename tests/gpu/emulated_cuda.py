"""A stand-in for `torch.cuda`. It raises where a rule that torch and CUDA have for captures is broken."""

import contextlib
import threading
import weakref
from types import SimpleNamespace

from gpu.recorded_graph import RecordedGraph


class Stream:
    cuda_stream = 0

    def __init__(self, handle=0):
        self.workspace = None  # cuBLAS's: the pool that it was allocated in

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class Pool:
    """Its memory goes back to the device with its last graph."""

    def __init__(self):
        self.graphs, self.is_freed, self.last_replayed = 0, False, lambda: None


class Graph:
    def __init__(self, cuda):
        self._cuda, self._pool = cuda, None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        cuda = self._cuda
        cuda.before("capture")
        assert cuda.current_stream() is not cuda.default_stream, "the default stream cannot be captured"
        assert not (pool and pool.is_freed), "a freed pool cannot be shared"
        self._pool, self._stream, self._recorded = pool or Pool(), cuda.current_stream(), RecordedGraph()
        self._pool.graphs += 1
        cuda.local.recording = self._recorded
        cuda.capturing.set()

    def capture_end(self):
        cuda, recorded = self._cuda, self._recorded
        cuda.local.recording = None
        cuda.capturing.clear()
        cuda.launches_a_graph.append(recorded.launches)
        if recorded.uses_cublas:
            assert hasattr(cuda.local, "blas_handle"), "cuBLAS cannot make a handle during a capture"
            self._stream.workspace = self._workspace = self._stream.workspace or self._pool

    def pool(self):
        return self._pool

    def replay(self):
        self._cuda.before("replay")
        assert not (self._recorded.uses_cublas and self._workspace.is_freed), "cuBLAS's workspace was freed"
        if (other := self._pool.last_replayed()) not in (None, self._recorded):
            other.spoil()  # graphs that share a pool write over each other's results
        self._pool.last_replayed = weakref.ref(self._recorded)
        self._recorded.replay()

    def reset(self):
        if pool := self._pool:
            self._pool = self._stream.workspace = None
            pool.graphs -= 1
            pool.is_freed = not pool.graphs

    __del__ = reset


class EmulatedCuda:
    ExternalStream = Stream

    def __init__(self, before):
        self.before, self.launches_a_graph = before, []
        self.default_stream, self.local, self.capturing = Stream(), threading.local(), threading.Event()

    def get_device_properties(self, device):
        return SimpleNamespace(
            name="an emulated GPU", total_memory=2**33, multi_processor_count=5, L2_cache_size=2**12
        )

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = previous

    def current_blas_handle(self):
        self.local.blas_handle = object()

    def synchronize(self):
        if self.capturing.is_set():
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def CUDAGraph(self):
        return Graph(self)
