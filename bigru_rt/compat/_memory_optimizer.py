"""Report, limit and free the memory that PyTorch models use."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import nn

from bigru_rt.compat._offload import offload_frozen

_MIB = 1 << 20


class MemoryOptimizer:
    """Memory tools for training and inference. Only `configure` changes process-wide settings."""

    def __init__(self, vram_fraction: float = 0.85, enable_amp: bool = True) -> None:
        if not 0 < vram_fraction <= 1:
            raise ValueError(f"vram_fraction must be above 0 and at most 1, not {vram_fraction!r}")
        self.vram_fraction = vram_fraction
        self.enable_amp = enable_amp

    def configure(self) -> None:
        """Turn on cuDNN's autotuner and TF32 products, and cap the current GPU at `vram_fraction`."""
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        if torch.cuda.is_available():
            try:
                torch.cuda.set_per_process_memory_fraction(float(self.vram_fraction))
            except RuntimeError as error:
                warnings.warn(f"GPU memory is not capped: {error}", RuntimeWarning, stacklevel=2)

    @staticmethod
    def cleanup() -> None:
        """Collect garbage, and hand PyTorch's unused GPU memory back to the driver."""
        gc.collect()
        # Starting CUDA only to clean up would take memory, and would break a later fork.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    @staticmethod
    def get_memory_mb() -> dict[str, Any]:
        """Memory in MiB: this process's own, the machine's, and PyTorch's on the GPU if there is one."""
        machine = psutil.virtual_memory()
        report = {
            "device": "cpu",
            "process_mb": psutil.Process().memory_info().rss / _MIB,
            "total_mb": machine.total / _MIB,
            "available_mb": machine.available / _MIB,
            "used_mb": machine.used / _MIB,
            "percent": machine.percent,
        }
        if torch.cuda.is_available():
            report |= {
                "device": "cuda",
                "allocated_mb": torch.cuda.memory_allocated() / _MIB,
                "cached_mb": torch.cuda.memory_reserved() / _MIB,
                "max_allocated_mb": MemoryOptimizer.report_peak(),
            }
        return report

    @staticmethod
    def report_peak() -> float:
        """The most memory that tensors have held on the current GPU, in MiB; 0 without a GPU."""
        return torch.cuda.max_memory_allocated() / _MIB if torch.cuda.is_available() else 0.0

    @contextmanager
    def zero_grad_context(self, model: nn.Module) -> Iterator[None]:
        """Free the model's gradients when the block ends, however it ends."""
        try:
            yield
        finally:
            model.zero_grad(set_to_none=True)
            self.cleanup()

    @staticmethod
    def enable_gradient_checkpointing(model: nn.Module) -> bool:
        """Call the model's own `gradient_checkpointing_enable()`, and return whether that worked."""
        enable = getattr(model, "gradient_checkpointing_enable", None)
        if enable is None:
            cause = f"{type(model).__name__} has no gradient_checkpointing_enable()"
        else:
            try:
                enable()
            except (ValueError, RuntimeError) as error:  # How a model says that it has no support.
                cause = str(error)
            else:
                return True
        warnings.warn(f"gradient checkpointing stays off: {cause}", RuntimeWarning, stacklevel=2)
        return False

    @staticmethod
    def cpu_offload_constrained(model: nn.Module) -> int:
        """Keep the frozen parameters on the CPU, and return the number of elements moved.

        The model still runs on its device: each `forward` borrows a copy of the weights that it reads.
        """
        count = offload_frozen(model)
        if count:
            MemoryOptimizer.cleanup()
        return count

    def amp_context(self, device_type: str | torch.device = "cpu") -> AbstractContextManager[Any]:
        """Autocast to bfloat16 on an accelerator. Does nothing on the CPU, or if `enable_amp` is false."""
        kind = torch.device(device_type).type
        if not self.enable_amp or kind == "cpu":
            return nullcontext()
        try:
            return torch.autocast(kind, dtype=torch.bfloat16)
        except RuntimeError as error:
            warnings.warn(f"mixed precision stays off: {error}", RuntimeWarning, stacklevel=2)
            return nullcontext()
