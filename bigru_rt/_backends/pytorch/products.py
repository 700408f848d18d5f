"""Matrix products in full float32, whatever the process has set. The settings stay as they are."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@functools.cache
def _libtorch() -> ctypes.PyDLL:
    return ctypes.PyDLL(torch._C.__file__)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Holds an `at::NoTF32Guard`, which has no Python binding. Unlike a setting, it is the thread's own."""
    library, guard = _libtorch(), ctypes.create_string_buffer(16)
    try:
        library._ZN2at11NoTF32GuardC1Ev(guard)
        yield
    finally:
        library._ZN2at11NoTF32GuardD1Ev(guard)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. It takes no bias, since torch would then call cuBLASLt, which ignores the guard."""
    cuda = torch.backends.cuda
    library = cuda if a.is_cuda else torch.backends.mkldnn
    if library.matmul.fp32_precision in ("none", "ieee"):
        return a @ b
    if a.is_cuda and cuda.preferred_blas_library() != torch._C._BlasBackend.Cublaslt:
        with without_tf32():
            return a @ b
    return (a.double() @ b.double()).float()
