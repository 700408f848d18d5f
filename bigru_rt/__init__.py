"""A fast inference runtime for PyTorch GRU models."""

from ._api.entry_points import accelerate, compile, compile_forward, load
from ._api.forward import ChunkedForward, Forward
from ._api.limits import Limits
from ._api.results import Generation
from ._api.runtime import Runtime
from ._api.sampling import sample
from ._api.state import State
from ._errors import FallbackWarning, StrictError

__version__ = "0.1.0"
__all__ = [
    "ChunkedForward",
    "FallbackWarning",
    "Forward",
    "Generation",
    "Limits",
    "Runtime",
    "State",
    "StrictError",
    "accelerate",
    "compile",
    "compile_forward",
    "load",
    "sample",
]
