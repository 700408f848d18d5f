"""Holds each kernel to its plain definition, once for each device, before anything relies on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._oom import is_out_of_memory
from ..._plan import ops
from ..._plan.graph import Node, Plan, Step
from ..._plan.ops.recurrent import GATES
from ..._plan.sizes import symbol
from ..interface import BIAS, SEEN, SETTINGS, Batch, Ragged, Request
from ..pytorch import TorchEngine, sample
from ..pytorch.kernels import Kernels
from ..pytorch.program import Program
from ..pytorch.tensors import isolated
from .arguments import WEIGHT_TYPES
from .device import Gpu
from .fused import FusedKernels
from .resident import Resident
from .sampler import fused_sample


def _random(*shape: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def _compare(gpu: Gpu, operation: str, *operands: Any, **options: str) -> None:
    moved = [x.to(gpu.device) if isinstance(x, Tensor) else x for x in operands]
    result = getattr(FusedKernels(gpu, KERNELS), operation)(*moved, **options).cpu()
    error = float((result - getattr(Kernels(), operation)(*operands, **options)).abs().max())
    if not error < 1e-3:
        raise ArithmeticError(f"{operation} is off by {error:.2g}")


def _linear(gpu: Gpu) -> None:
    for dtype in WEIGHT_TYPES:
        for lines, columns in ((1, 136), (5, 37)):
            weight = (_random(6, columns) / 8).to(dtype)
            _compare(gpu, "linear", _random(lines, columns), weight, _random(lines, 6), "tanh")


def _recurrent(cell: str, gpu: Gpu) -> None:
    gates, parts = GATES[cell], 1 + (cell == "lstm")
    for dtype in WEIGHT_TYPES:
        for lines, width in ((1, 8), (5, 3)):
            rows = gates * width
            own = (_random(lines, parts * width), _random(rows, width).to(dtype), _random(rows))
            fused = (_random(lines, 36), (_random(rows, 36) / 4).to(dtype))
            _compare(gpu, "recurrent_step", _random(lines, rows), *own, *fused, cell=cell)
    own = (_random(2, parts * 8), _random(2, gates * 4, 4), _random(2, gates * 4))
    _compare(gpu, "recurrent_sequence", _random(2, 3, gates * 8), *own, None, cell=cell)


def _gates(gpu: Gpu) -> None:
    for cell, state in (("gru", _random(20, 20)), ("lstm", _random(20, 30))):
        _compare(gpu, "gates", _random(20, 60), _random(21, 60)[1:], state, cell)


def _attention(gpu: Gpu) -> None:
    operands = (_random(2, 40, 20), _random(2, 20), _random(3, 20)[1:], _random(2, 40, 9), _random(2, 40))
    mask, lengths = (_random(3, 40)[1:] > 1).float(), torch.from_numpy(np.array([40, 7], np.int64))
    _compare(gpu, "attention", *operands, mask, -math.inf, lengths)


def _sampler(gpu: Gpu) -> None:
    settings = np.zeros(4, SETTINGS)
    settings["temperature"], settings["top_k"] = [0, 0.7, 1, 1], [0, 40, 0, 300]
    settings["top_p"], settings["min_p"] = [1, 0.9, 0.8, 1], [0, 0, 0, 0.01]
    settings["repetition_penalty"], settings["presence_penalty"] = 1.3, 0.3
    logits = _random(4, 1500) * 2
    first, second = logits[0].topk(2).indices.tolist()
    request = Request(
        settings, True, Ragged.of([[(first, 1, 2)]], SEEN), Ragged.of([[(second, -math.inf)]], BIAS)
    )
    found, expected = fused_sample(gpu, logits, request), sample(logits, request)
    if not np.array_equal(found[:2], expected[:2]) or found[2]:
        raise ArithmeticError(f"it drew {found[0].tolist()}, not {expected[0].tolist()}")


def _resident(gpu: Gpu) -> None:
    def constant(*shape: int) -> Node:
        return ops.const(_random(*shape).numpy() / 2)

    source, hidden, table = ops.given((symbol(0),), 0), ops.slot((6,), 0), constant(40, 18)
    memory = ops.recurrent_sequence(
        ops.gather(table, source), constant(6), constant(1, 18, 6), constant(1, 18)
    )
    following = ops.recurrent_step(ops.gather(table, ops.token()), hidden, constant(18, 6), constant(18))
    logits = ops.softmax(ops.linear(following, constant(40, 6), constant(40)), True)
    last = ops.view(memory, (6,), (symbol(0) - 1, 0), [(1, 1)])
    plan = Plan((source,), 1, (), (last,), (hidden,), Step((), (following,), logits, logits))

    settings = np.zeros(1, SETTINGS)
    settings[["max_new_tokens", "temperature", "top_p", "repetition_penalty"]] = 3, 1, 1, 1
    batch = Batch(np.array([[3], [1]]), [np.array([7, 0, 39, 5], np.float32)])
    request = Request(settings, True, bos_id=1, logprobs=True)
    found = Resident(gpu, Program(plan, gpu.device, "float32", Kernels()), []).generate(batch, request)
    expected = TorchEngine(plan).generate(batch, request)
    if found is None or not np.allclose(found.logprobs, expected.logprobs, atol=1e-3):  # type: ignore[arg-type]
        raise ArithmeticError(f"it drew {found and found.tokens.tolist()}, not {expected.tokens.tolist()}")


_CHECKS: dict[str, Callable[[Gpu], None]] = {
    "linear": _linear,
    "gru": functools.partial(_recurrent, "gru"),
    "lstm": functools.partial(_recurrent, "lstm"),
    "gates": _gates,
    "attention": _attention,
    "sampler": _sampler,
}
KERNELS = tuple(_CHECKS)  # those that have a plain definition
_CHECKS["resident"] = _resident


def failures(gpu: Gpu, kernels: Iterable[str]) -> dict[str, str]:
    """Why each of these kernels that cannot be used cannot. Running out of memory is raised instead."""
    for kernel in (kernels := list(kernels)):
        if kernel not in gpu.verdicts:
            try:
                with isolated(gpu.device), isolated(torch.device("cpu")):
                    _CHECKS[kernel](gpu)
                gpu.verdicts[kernel] = None
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                gpu.verdicts[kernel] = str(error).strip().partition("\n")[0] or type(error).__name__
    return {kernel: reason for kernel in kernels if (reason := gpu.verdicts[kernel])}


def reasons_for(failed: dict[str, str]) -> list[str]:
    """One line for each distinct cause."""
    return [
        f"plain PyTorch replaces the GPU's {', '.join(k for k in failed if failed[k] == reason)}: {reason}"
        for reason in dict.fromkeys(failed.values())
    ]
