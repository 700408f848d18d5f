"""A fast inference runtime for PyTorch recurrent models."""

import typing as _typing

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

if _typing.TYPE_CHECKING:
    from ._batcher import Batcher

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


def __getattr__(name: str) -> _typing.Any:
    if name != "Batcher":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._batcher import Batcher  # with asyncio, it would be a third of the import

    return Batcher
