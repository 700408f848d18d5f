"""Finds the compiled extension, and the instruction set that it should use."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
from pathlib import Path
from typing import Any

OVERRIDE = "BIGRU_RT_ISA"
_PACKAGE = Path(__file__).resolve().parents[2]


@functools.cache
def _load() -> tuple[Any, str | None]:
    try:
        module = importlib.import_module(f"{_PACKAGE.name}._native")
    except ImportError as error:
        return None, _explain(error)
    module.set_main_thread(threading.main_thread().ident)
    os.register_at_fork(after_in_child=lambda: module.set_main_thread(threading.get_ident()))
    return module, None


def _explain(error: ImportError) -> str:
    if not isinstance(error, ModuleNotFoundError):
        return f"the native extension failed to load: {error}"
    for folder in (Path(entry, _PACKAGE.name).resolve() for entry in sys.path):
        if folder != _PACKAGE and any(folder.glob("_native.*.so")):
            return (
                f"the source folder {_PACKAGE} has no native extension and hides the build installed in "
                f"{folder}; run from another directory, or use `pip install -e .`"
            )
    return f"the native extension has not been built in {_PACKAGE}; run `pip install .` with a C++20 compiler"


def unavailable_reason() -> str | None:
    """Why the native engine cannot run here, or None if it can."""
    return _load()[1]


def extension() -> Any:
    module, reason = _load()
    if module is None:
        raise RuntimeError(reason)
    return module


@functools.cache
def supported_instruction_sets() -> tuple[str, ...]:
    """Those that this processor runs, the fastest first."""
    return tuple(extension().instruction_sets())


def instruction_set() -> str:
    """The one that new engines use: the fastest, unless the environment names another."""
    supported = supported_instruction_sets()
    name = (extension().getenv(OVERRIDE) or "").strip().lower() or supported[0]
    if name == "baseline":
        return supported[-1]
    if name not in supported:
        raise ValueError(f"{OVERRIDE} is {name!r}, but this processor runs only {', '.join(supported)}")
    return name
