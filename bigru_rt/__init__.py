"""A fast inference runtime for PyTorch GRU models."""

from ._batcher import Batcher
from ._errors import FallbackWarning, StrictError
from ._optimize.entry_point import optimize
from ._runtime.entry_points import accelerate, compile, compile_forward, compile_stream, load
from ._runtime.forward import ChunkedForward, Forward
from ._runtime.limits import Limits
from ._runtime.results import Generation
from ._runtime.runtime import Runtime
from ._runtime.sampling import sample
from ._runtime.state import State
from ._runtime.streams.streamer import Stream, Streamer

__version__ = "0.1.0"
__all__ = [
    "Batcher",
    "ChunkedForward",
    "FallbackWarning",
    "Forward",
    "Generation",
    "Limits",
    "Runtime",
    "State",
    "Stream",
    "Streamer",
    "StrictError",
    "accelerate",
    "compile",
    "compile_forward",
    "compile_stream",
    "load",
    "optimize",
    "sample",
]
