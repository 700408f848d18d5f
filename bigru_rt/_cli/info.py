"""`bigru-rt info`: what this installation can use on this machine."""

from __future__ import annotations

import argparse
import json
import platform
from pathlib import Path
from typing import Any

from .. import __version__
from .._backends import native
from .._torch import has_torch

HELP = "show the instruction set, threads, C library, CUDA build, devices and Triton's version"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write one JSON object")


def _gpu_facts() -> tuple[str | None, dict[str, Any]]:
    """torch's version, and what can be used of CUDA."""
    if not has_torch():
        return None, {"cuda_built": False, "devices": [], "triton": None}
    import torch

    from .._backends.cuda import cuda_info

    return str(torch.__version__), cuda_info()


def c_library_paths() -> dict[str, str | None]:
    """It is installed beside the extension, which in an editable install is not beside this file."""
    if not native.unavailable_reason():
        folder = Path(native.extension().__file__).with_name("c")
        if (library := folder / "lib" / "libbigru.so").exists():
            return {"c_include_dir": str(folder / "include"), "c_library": str(library)}
    return {"c_include_dir": None, "c_library": None}


def _facts() -> dict[str, Any]:
    torch_version, cuda = _gpu_facts()
    problem = native.unavailable_reason()
    return {
        "version": __version__,
        "python": platform.python_version(),
        "torch": torch_version,
        "native": problem is None,
        **({"native_problem": problem} if problem else {}),
        "instruction_set": None if problem else native.instruction_set(),
        "instruction_sets": [] if problem else list(native.supported_instruction_sets()),
        "threads": native.default_threads(),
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
