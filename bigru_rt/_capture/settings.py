"""The process's settings while a model is recorded and verified."""

from __future__ import annotations

import contextlib
import random
import sys
import warnings
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """cuDNN rounds to TF32 by default, and its errors would be taken for the plan's."""
    backends = torch.backends
    with contextlib.ExitStack() as restore:
        # The older switches go first. Once the newer ones disagree with them, reading them raises.
        with contextlib.suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                restore.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        for library, operations in _PRECISION_SWITCHES.items():
            for operation in operations:
                switch = getattr(getattr(backends, library), operation)
                if switch.fp32_precision not in ("ieee", "none"):
                    restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                    switch.fp32_precision = "ieee"
        yield


_PRECISION_SWITCHES = {"cuda": ("matmul",), "cudnn": ("conv", "rnn"), "mkldnn": ("matmul", "conv", "rnn")}


@contextlib.contextmanager
def for_capture() -> Iterator[None]:
    with same_random_state(), full_float32(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")  # the model would repeat its own for every probe
        if "torch._dynamo.eval_frame" in sys.modules:  # it would trace the recorder itself
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
