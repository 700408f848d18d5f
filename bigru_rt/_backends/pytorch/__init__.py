"""Runs a plan in plain PyTorch, batched. It is the last resort on a CPU and the base of the GPU path."""

from .engine import TorchEngine
from .sampler import Sampler, sample
from .stepped import Stepped, SteppedRows, Want

__all__ = ["Sampler", "Stepped", "SteppedRows", "TorchEngine", "Want", "sample"]
