"""What this installation can use on this machine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .._backends import native
from .._torch import has_torch


def c_library_paths() -> dict[str, str | None]:
    """It is installed beside the extension, which in an editable install is not beside this file."""
    if not native.unavailable_reason():
        folder = Path(native.extension().__file__).with_name("c")
        if (library := folder / "lib" / "libbigru.so").exists():
            return {"c_include_dir": str(folder / "include"), "c_library": str(library)}
    return {"c_include_dir": None, "c_library": None}


def native_facts() -> dict[str, Any]:
    problem = native.unavailable_reason()
    return {
        "native": problem is None,
        **({"native_problem": problem} if problem else {}),
        "instruction_set": None if problem else native.instruction_set(),
        "instruction_sets": [] if problem else list(native.supported_instruction_sets()),
        "threads": native.default_threads(),
    }


def gpu_facts() -> tuple[str | None, dict[str, Any]]:
    """torch's version, and what can be used of CUDA."""
    if not has_torch():
        return None, {"cuda_built": False, "devices": [], "triton": None}
    import torch

    from .._backends.cuda import cuda_info

    return str(torch.__version__), cuda_info()
