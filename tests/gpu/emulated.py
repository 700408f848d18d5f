"""The GPU backend on CPU tensors: the CUDA sources on fibers, Triton in its interpreter, recorded graphs.

`emulated_engine(plan, precision=..., gpu=EmulatedGpu(before=hook))` is a real `CudaEngine`. The hook is
called with a kernel's name, "capture" or "replay" before each, and may raise, for instance out of memory.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from gpu.emulated_cuda import EmulatedCuda
from torch.utils._pytree import tree_leaves

from bigru_rt._backends.cuda import CudaEngine
from bigru_rt._backends.cuda.device import Gpu
from bigru_rt._backends.pytorch.kernels import Kernels
from bigru_rt._backends.pytorch.tensors import isolated

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc" / "cuda"
_ONE_AT_A_TIME = threading.RLock()  # the fibers and Triton's interpreter are global


def built(source, flags, inputs=(), libraries=()):
    """The shared library, which is compiled again only when its flags or files change."""
    flags = ["-std=c++20", "-shared", "-fPIC", *flags]
    contents = b"".join(map(Path.read_bytes, sorted([source, *inputs])))
    digest = hashlib.sha256(" ".join(flags).encode() + contents).hexdigest()[:16]
    path = HERE.parents[1] / "build" / "emulator" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = [os.environ.get("CXX", "g++"), *flags, source, *libraries]
            subprocess.run([*command, "-o", f"{folder}/new.so"], check=True)
            os.replace(f"{folder}/new.so", path)
    return ctypes.CDLL(str(path))


@functools.cache
def library():
    # A misaligned vector load is an error on a GPU, so it traps here too.
    flags = "-O2 -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE -Wall -Wextra -Werror"
    flags += " -Wno-unknown-pragmas -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    headers = [*SOURCES.rglob("*h"), SOURCES.parent / "program" / "function.h", HERE / "emulator.h"]
    loaded = built(HERE / "emulator.cpp", [*flags.split(), f"-I{SOURCES}"], headers)
    loaded.launch.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_bool]
    loaded.launch.restype = ctypes.c_char_p
    return loaded


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


class _Interpreter:
    """Runs the kernel as TRITON_INTERPRET=1 would, which works only if it is set before Triton's import."""

    def __init__(self, kernel, run):
        self._kernel, self._run = kernel, run

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self._run("attention", lambda: self._launch(grid, args, kwargs), args)

    def _launch(self, grid, args, kwargs):
        from triton import JITFunction

        def call(helper, *args, **kwargs):
            return _interpreted(helper.fn)(*args, **kwargs)

        with mock.patch.object(JITFunction, "__call__", call), np.errstate(all="ignore"):
            _interpreted(self._kernel.fn)[grid](*args, **kwargs)


class EmulatedGpu(Gpu):
    """`backwards` reverses the order of blocks and threads. `extension=False` acts as a build without nvcc.

    Triton's interpreter is slow, and spoils real launches in the same process. Without `interpret`, or on a
    machine with a GPU, attention runs as its plain definition.
    """

    def __init__(
        self, backwards=False, extension=True, interpret=True, before=lambda event: None, device="cpu"
    ):
        self.cuda = EmulatedCuda(before)
        super().__init__(torch.device(device), self.cuda)
        self.backwards, self.has_extension = backwards, extension
        self.interpret = interpret and not torch.cuda.is_available()

    def _run(self, event, action, operands):
        def locked():
            with _ONE_AT_A_TIME:
                action()

        self.cuda.before(event)
        graph = getattr(self.cuda.local, "recording", None)
        tensors = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]
        locked() if graph is None else graph.add(locked, tensors)

    def capture(self, body):
        return super().capture(lambda: self.cuda.local.recording.capture(body))

    def extension(self):
        if not self.has_extension:
            raise ImportError("bigru_rt was built without its CUDA extension")
        return SimpleNamespace(
            launch=self._launch_packed,
            launch_and_wait=lambda kernel, arguments, stream, device: self._launch_packed(
                kernel, arguments, stream
            ),
            allow_shared_memory=lambda: 64 << 10,
            create_stream=lambda: 1,
        )

    def host_memory(self, floats):
        return torch.empty(floats, dtype=torch.float32, device="cpu")

    def launch(self, kernel, *fields):
        self.cuda.local.fields = fields
        try:
            super().launch(kernel, *fields)
        finally:
            del self.cuda.local.fields

    def _launch_packed(self, kernel, arguments, stream):
        backwards = self.backwards

        def action():
            if error := library().launch(kernel.encode(), arguments, len(arguments), backwards):
                raise RuntimeError(error.decode())

        self._run(kernel, action, getattr(self.cuda.local, "fields", ()))

    def attention(self, *operands):
        if not self.interpret:
            self.cuda.before("attention")
            return Kernels().attention(*operands)
        from bigru_rt.kernels import attention

        return attention.attention(*operands, kernel=_Interpreter(attention.attention_kernel, self._run))


def emulated_engine(plan, device="cuda", precision="float32", gpu=None):
    """Has `CudaEngine`'s signature, so it can be patched in for it."""
    return CudaEngine(plan, device, precision, gpu or EmulatedGpu())


@functools.cache
def _shared_gpu():
    return EmulatedGpu(interpret=False)


class CapturedEngine(CudaEngine):
    """Gives each forward pass's results from its graph, where it can have one."""

    def __init__(self, plan, gpu=None):
        super().__init__(plan, gpu=gpu or _shared_gpu())
        self._resident = None

    def forward(self, batch):
        super().forward(batch)
        with self._gpu.borrowed(), isolated(self.device):
            self._graphs.capture_all()
        assert not self.fallback_reasons
        return super().forward(batch)


def graphs_only(monkeypatch):
    monkeypatch.setattr(CudaEngine, "_make_resident", lambda self: None)


def usual_engine(plan):
    """It runs the resident kernel where it can."""
    return CudaEngine(plan, gpu=_shared_gpu())


def install(monkeypatch, gpu):
    """Makes it the machine's one GPU, so that device="cuda" runs on it."""
    monkeypatch.setattr("bigru_rt._fallback.placement.count_gpus", lambda: 1)
    monkeypatch.setattr("bigru_rt._fallback.placement.has_cuda_extension", lambda: gpu.has_extension)
    monkeypatch.setattr("bigru_rt._backends.cuda.engine.gpu_for", lambda device: gpu)
    return gpu
