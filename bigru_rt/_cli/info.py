"""`bigru-rt info`: what this installation can use on this machine."""

from __future__ import annotations

import argparse
import json
import platform
from typing import Any

from .. import __version__
from .._runtime import c_library_paths, gpu_facts, native_facts

HELP = "show the instruction set, threads, C library, CUDA build, devices and Triton's version"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write one JSON object")


def _facts() -> dict[str, Any]:
    torch_version, cuda = gpu_facts()
    return {
        "version": __version__,
        "python": platform.python_version(),
        "torch": torch_version,
        **native_facts(),
        **c_library_paths(),
        **cuda,
    }


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) or "none"
    if isinstance(value, dict):
        details = f"compute capability {value['capability']}, {value['memory_bytes'] / 2**30:.0f} GiB"
        return f"cuda:{value['index']} {value['name']} ({details})"
    return "none" if value is None else str(value)


def run(args: argparse.Namespace) -> int:
    facts = _facts()
    lines = (f"{name:<18}{_shown(value)}" for name, value in facts.items())
    print(json.dumps(facts, indent=2) if args.json else "\n".join(lines))
    return 0
