"""The native CPU backend. It imports without torch, and without its extension."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ..interface import SETTINGS, Fault, Request
from .engine import NativeEngine, decoded_from, faults_from, hypotheses_from
from .extension import extension, instruction_set, supported_instruction_sets, unavailable_reason
from .threads import default_threads

__all__ = [
    "NativeEngine",
    "decoded_from",
    "default_threads",
    "extension",
    "fingerprint",
    "hypotheses_from",
    "instruction_set",
    "measure_limits",
    "sample",
    "settings_parser",
    "supported_instruction_sets",
    "unavailable_reason",
]


@functools.cache
def settings_parser() -> Callable[..., tuple[np.ndarray, bool, int]]:
    """A function like `pytorch.parse_settings`."""
    return functools.partial(extension().parse_settings, SETTINGS)


def sample(logits: np.ndarray, request: Request, threads: int) -> tuple[np.ndarray, np.ndarray, list[Fault]]:
    """A token for each row of float32 [rows, vocab], how many tokens the filters kept, and the faults."""
    tokens, kept, faults = extension().sample(logits, request, instruction_set(), threads)
    return tokens, kept, faults and faults_from(faults)


def fingerprint(arrays: list[np.ndarray], threads: int) -> int:
    """A 64-bit hash of the arrays' bytes in row-major order, and of where each array ends."""
    return extension().fingerprint(arrays, threads)


def measure_limits(threads: int, working_set_bytes: int) -> tuple[float, float]:
    """The float32 product's best GFLOP/s, and its best GB/s for one row on that many bytes of weights."""
    return extension().measure_limits(instruction_set(), threads, working_set_bytes)
