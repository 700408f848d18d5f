"""Names the machine and the software that the figures belong to."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from .. import __version__
from .._runtime import native_facts


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
        # An Arm machine's name is not in /proc/cpuinfo, but lscpu can look it up.
        text = Path("/proc/cpuinfo").read_text()
        if "model name" not in text:
            text = subprocess.check_output(["lscpu"], text=True, env={**os.environ, "LC_ALL": "C"})
        if found := re.search(r"^model name\s*:\s*(.+)", text, re.IGNORECASE | re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()


def _caches_kib() -> dict[str, int]:
    sizes = {}
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[f"L{level}"] = int(size.removesuffix("K"))
    return sizes


def gpus() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(k) for k in range(torch.cuda.device_count())]


def describe() -> dict[str, Any]:
    return {
        "processor": _processor(),
        "usable_cores": usable_cores(),
        "instruction_set": native_facts()["instruction_set"],
        "caches_kib": _caches_kib(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "gpus": gpus(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions(packages: Iterable[str]) -> dict[str, str]:
    found = {"bigru_rt": __version__, "python": platform.python_version()}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
