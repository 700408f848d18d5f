"""The structs of csrc/cuda/arguments.h. This is the one place where tensors become pointers."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..interface import SETTINGS

WINDOW = 32
RECORD = np.dtype(
    [
        ("settings", SETTINGS),
        *((name, np.int64) for name in ("token", "drawn", "finish", "kept", "cause")),
        ("fault", np.float32, 2),
        ("tokens", np.int32, WINDOW),
        ("logprobs", np.float32, WINDOW),
    ]
)
WEIGHT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Matrix(NamedTuple):
    """float32 [lines, columns] with any strides, or None."""

    tensor: Tensor | None


class Weights(NamedTuple):
    """Contiguous, of one of `WEIGHT_TYPES`, or None."""

    tensor: Tensor | None


class Array(NamedTuple):
    """Contiguous, or None."""

    tensor: Tensor | None
    dtype: torch.dtype = torch.float32


Field = Matrix | Weights | Array | int


def _words(field: Field, device: torch.device) -> tuple[int, ...]:
    if isinstance(field, int):
        return (field,)
    if (x := field.tensor) is None:
        return (0,) if isinstance(field, Array) else (0, 0, 0)
    if x.device == device:
        if isinstance(field, Matrix) and x.dtype == torch.float32 and x.ndim == 2:
            return (x.data_ptr(), *x.stride())
        if isinstance(field, Weights) and x.dtype in WEIGHT_TYPES and x.is_contiguous():
            return x.data_ptr(), WEIGHT_TYPES.index(x.dtype), x.shape[-1]
        if isinstance(field, Array) and x.dtype == field.dtype and x.is_contiguous():
            return (x.data_ptr(),)
    found = f"{x.dtype} {list(x.shape)} with strides {x.stride()} on {x.device}"
    raise TypeError(f"a kernel on {device} cannot take {found} as its {type(field).__name__}")


def packed(fields: tuple[Field, ...], device: torch.device) -> bytes:
    words = [word for field in fields for word in _words(field, device)]
    return struct.pack(f"{len(words)}q", *words)
