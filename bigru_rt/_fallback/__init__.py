"""One wrapper around any engine: rows that it cannot run go to the user's code, and a full GPU is left."""

from .engine import FallbackEngine
from .placement import Options, on_cpu
from .session import FallbackSession

__all__ = ["FallbackEngine", "FallbackSession", "Options", "on_cpu"]
