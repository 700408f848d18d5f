"""Compiled models and their requests. These names are all that `compat`, `bench`, `_cli` and `ray` need."""

from .._backends.interface import Batch, Legacy, Ragged, Request
from .._backends.native import NativeEngine, default_threads, measure_limits
from .._checks import count, one_of
from .._errors import warn
from .._fallback import Options
from .._oom import is_out_of_memory
from .arrays import as_array, as_ids
from .batch_jobs import OneOutput, check_settings, generate_part, result_columns
from .decoding import decoded_steps
from .model import CompiledModel
from .sampling import draw, seen_tokens
from .settings import parse_settings

__all__ = [
    "Batch",
    "CompiledModel",
    "Legacy",
    "NativeEngine",
    "OneOutput",
    "Options",
    "Ragged",
    "Request",
    "as_array",
    "as_ids",
    "check_settings",
    "count",
    "decoded_steps",
    "default_threads",
    "draw",
    "generate_part",
    "is_out_of_memory",
    "measure_limits",
    "one_of",
    "parse_settings",
    "result_columns",
    "seen_tokens",
    "warn",
]
