"""Compiled models and their requests. These names are all that `compat`, `bench`, `_cli` and `ray` need."""

from .._backends.interface import Batch, Legacy, Ragged, Request
from .._backends.native import NativeEngine, default_threads, measure_limits
from .._checks import count, one_of
from .._errors import warn
from .._fallback import Options
from .._oom import is_out_of_memory
from .._plan.graph import Plan
from .._plan.inspection import flops_of_row, recurrent_weights, table_rows
from .._text import Context
from .arrays import as_array, as_ids
from .batch_jobs import OneOutput, check_settings, generate_part, result_columns
from .decoding import decoded_steps
from .installation import c_library_paths, gpu_facts, native_facts
from .model import CompiledModel
from .sampling import draw, seen_tokens
from .settings import parse_settings

__all__ = [
    "Batch",
    "CompiledModel",
    "Context",
    "Legacy",
    "NativeEngine",
    "OneOutput",
    "Options",
    "Plan",
    "Ragged",
    "Request",
    "as_array",
    "as_ids",
    "c_library_paths",
    "check_settings",
    "count",
    "decoded_steps",
    "default_threads",
    "draw",
    "flops_of_row",
    "generate_part",
    "gpu_facts",
    "is_out_of_memory",
    "measure_limits",
    "native_facts",
    "one_of",
    "parse_settings",
    "recurrent_weights",
    "result_columns",
    "seen_tokens",
    "table_rows",
    "warn",
]
