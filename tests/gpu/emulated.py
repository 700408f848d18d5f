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
from unittest import mock

import numpy as np
import torch
from gpu.recorded_graph import RecordedGraph

from bigru_rt._backends.cuda import CudaEngine
from bigru_rt._backends.cuda.arguments import packed
from bigru_rt._backends.cuda.device import Gpu
from bigru_rt._backends.pytorch.kernels import Kernels

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "csrc" / "cuda"
_ONE_AT_A_TIME = threading.RLock()  # the fibers and Triton's interpreter are global


@functools.cache
def library():
    # A misaligned vector load is an error on a GPU, so it traps here too.
    flags = (
        "-std=c++20 -O2 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE -Wall -Wextra"
    )
    flags += " -Werror -Wno-unknown-pragmas -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    files = sorted([*SOURCES.glob("*h"), *HERE.glob("emulator.*")])
    digest = hashlib.sha256(flags.encode() + b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
    path = HERE.parents[1] / "build" / "emulator" / f"{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = [os.environ.get("CXX", "g++"), *flags.split(), f"-I{SOURCES}", HERE / "emulator.cpp"]
            subprocess.run([*command, "-o", f"{folder}/new.so"], check=True)
            os.replace(f"{folder}/new.so", path)
    loaded = ctypes.CDLL(str(path))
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
        return lambda *args, **kwargs: self._run("attention", lambda: self._launch(grid, args, kwargs))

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

    name = "an emulated GPU"

    def __init__(self, backwards=False, extension=True, interpret=True, before=lambda event: None):
        super().__init__(torch.device("cpu"))
        self.backwards, self.extension, self.before = backwards, extension, before
        self.interpret = interpret and not torch.cuda.is_available()
        self.launches_a_graph = []
        self._local = threading.local()

    def _run(self, event, action):
        def locked():
            with _ONE_AT_A_TIME:
                action()

        self.before(event)
        graph = getattr(self._local, "graph", None)
        locked() if graph is None else graph.add(locked)

    def launch(self, kernel, *fields):
        if not self.extension:
            raise ImportError("bigru_rt was built without its CUDA extension")
        arguments, backwards = packed(fields, self.device), self.backwards

        def action():
            if error := library().launch(kernel.encode(), arguments, len(arguments), backwards):
                raise RuntimeError(error.decode())

        self._run(kernel, action)

    def attention(self, *operands):
        if not self.interpret:
            self.before("attention")
            return Kernels().attention(*operands)
        from bigru_rt.kernels import attention

        return attention.attention(*operands, kernel=_Interpreter(attention.attention_kernel, self._run))

    def synchronize(self):
        pass

    def reserved_share(self):
        return 0.0

    def capture(self, body):
        self.before("capture")
        body()
        self._local.graph = graph = RecordedGraph()
        try:
            result = graph.capture(body)
        finally:
            self._local.graph = None
        self.launches_a_graph.append(graph.launches)

        def replay():
            self.before("replay")
            graph.replay()

        return replay, result


def emulated_engine(plan, device="cuda", precision="float32", gpu=None):
    """Has `CudaEngine`'s signature, so it can be patched in for it."""
    return CudaEngine(plan, device, precision, gpu or EmulatedGpu())
