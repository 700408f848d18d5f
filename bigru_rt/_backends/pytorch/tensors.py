"""Tensor helpers that depend on none of the caller's torch settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from ..._exit import pause_if_exiting


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Turns off autograd and autocast, for this thread only."""
    pause_if_exiting()
    is_casting = torch.is_autocast_enabled(device.type)
    with torch.inference_mode(), torch.autocast(device.type, enabled=False) if is_casting else nullcontext():
        yield


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """On the CPU the result may share the array's memory."""
    if not (array.flags.writeable and array.flags.c_contiguous) or min(array.strides, default=0) < 0:
        array = array.copy()
    return torch.from_numpy(array).to(device)


def download(tensor: Tensor) -> np.ndarray:
    """A contiguous array that shares nothing with the tensor."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(0, n) for n in shape)


def copy_corner(target: Tensor, source: Tensor) -> None:
    """Copies what the two shapes have in common."""
    if target.shape == source.shape:
        target.copy_(source)
    else:
        common = corner([min(pair) for pair in zip(target.shape, source.shape)])
        target[common].copy_(source[common])


def resized(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Cuts or pads the end of each axis."""
    if all(have >= want for have, want in zip(x.shape, shape)):
        return x if x.shape == shape else x[corner(shape)]
    result = x.new_zeros(shape)
    copy_corner(result, x)
    return result


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Makes [rows, n] broadcast against a batched value of this rank, with n on the row's `axis`."""
    return x.reshape(x.shape[0], *(x.shape[1] if k == axis else 1 for k in range(rank)))


def per_row(x: Tensor, rank: int) -> Tensor:
    """Makes [rows] broadcast against a batched value of this rank."""
    return x.reshape(len(x), *[1] * rank)
