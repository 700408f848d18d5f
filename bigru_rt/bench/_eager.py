"""The user's model in eager PyTorch: the reference, a peer, and what the other peers are exported from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from .._nests import leaves
from ._job import Job, Request
from ._peer_loop import Stepper
from ._sources import pieces_of


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(nest, "", objects=True) if isinstance(leaf, torch.Tensor)]


def start_of(pieces: dict[str, Any]) -> Any:
    return pieces["forward" if "forward" in pieces else "start"]


def as_logits(pieces: dict[str, Any], scores: torch.Tensor) -> torch.Tensor:
    scores = scores if scores.dim() == 2 else scores.reshape(-1, scores.shape[-1])
    return scores.log() if pieces.get("scores") == "probabilities" else scores


def modules_of(pieces: dict[str, Any], inputs: tuple[np.ndarray, ...]) -> list[nn.Module]:
    """The modules that the functions use, even from a closure. They are left in eval mode."""
    found: dict[nn.Module, None] = {}

    def note(module: nn.Module, _: object = None) -> None:
        found[module.eval()] = None

    for key in ("forward", "start", "step"):
        if isinstance(owner := getattr(pieces.get(key), "__self__", pieces.get(key)), nn.Module):
            note(owner)
    with nn.modules.module.register_module_forward_pre_hook(note), torch.no_grad():
        device = next((weight.device for module in found for weight in module.parameters()), "cpu")
        state = start_of(pieces)(*(torch.tensor(x, device=device) for x in inputs))
        if "step" in pieces:
            pieces["step"](torch.full((1,), pieces.get("bos_id") or 0, device=device), state)
    return list(found)


class Eager(Stepper):
    def __init__(self, pieces: dict[str, Any], threads: int, device: str = "cpu") -> None:
        super().__init__()
        self._pieces, self._threads, self._device = pieces, threads, device
        self._start, self._step = start_of(pieces), pieces.get("step")

    def activate(self) -> None:
        torch.set_num_threads(self._threads)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array) if self._device == "cpu" else torch.from_numpy(array).to(self._device)

    def start(self, inputs: tuple[np.ndarray, ...]) -> Any:
        result = self._start(*map(self._tensor, inputs))
        return result if self._step else [tensor.numpy(force=True) for tensor in tensors_in(result)]

    def step(self, tokens: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        assert self._step is not None
        scores, state = self._step(self._tensor(tokens), state)
        return as_logits(self._pieces, scores).numpy(force=True), state

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        # On a GPU, tensors that the model makes for itself must land there too.
        with (
            torch.inference_mode(),
            contextlib.nullcontext() if self._device == "cpu" else torch.device(self._device),
        ):
            yield

    def stream(self, job: Job, request: Request) -> Iterator[np.ndarray]:
        with self._serving():
            yield from super().stream(job, request)

    def run(self, job: Job, request: Request) -> Any:
        with self._serving():
            return super().run(job, request)


def open_eager(name: str, inputs: tuple[np.ndarray, ...], threads: int, device: str) -> Eager:
    pieces = pieces_of(name)
    for module in modules_of(pieces, inputs):
        module.to(device)
    if device != "cpu":
        torch.backends.cudnn.allow_tf32 = False  # its GRUs would not be float32 otherwise
    return Eager(pieces, threads, device)
