"""Runs a plan in plain PyTorch, batched. It is the last resort on a CPU and the base of the GPU path."""

from .engine import TorchEngine
from .sampler import Sampler, sample
from .session import SteppedSession
from .settings import parse_settings
from .stepper import Stepped, Stepper, Want

__all__ = [
    "Sampler",
    "Stepped",
    "SteppedSession",
    "Stepper",
    "TorchEngine",
    "Want",
    "parse_settings",
    "sample",
]
