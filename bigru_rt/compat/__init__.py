"""The generators and memory helpers that bigru_rt replaces, with the same arguments and results."""

from .._torch import require_torch

require_torch("bigru_rt.compat")

# ruff: noqa: E402
from ._context_window import ContextWindowConfig, ContextWindowManager, make_default_context_window
from ._cpu_fallback import safe_device_call, with_cpu_fallback
from ._filters import apply_sampling_filters
from ._generator import BiGRUTGenerator
from ._memory_optimizer import MemoryOptimizer
from ._perplexity import evaluate_perplexity
from ._sampling import generate_with_sampling

__all__ = [
    "BiGRUTGenerator",
    "ContextWindowConfig",
    "ContextWindowManager",
    "MemoryOptimizer",
    "apply_sampling_filters",
    "evaluate_perplexity",
    "generate_with_sampling",
    "make_default_context_window",
    "safe_device_call",
    "with_cpu_fallback",
]
