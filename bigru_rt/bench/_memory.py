"""Peak memory, in a fresh process for each engine: in a shared one, each would reuse what others freed."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import pickle
import re
import resource
import subprocess
import sys
from pathlib import Path

from ._job import Job, Opener
from ._results import Memory
from ._stdout import stdout_to

_STATUS = Path("/proc/self/status")


def measure(opener: Opener, job: Job) -> Memory:
    command = [sys.executable, "-c", f"import {__name__} as child; child.serve()"]
    same_path = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, input=pickle.dumps((opener, job)), capture_output=True, env=same_path)
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(last_words or f"the process ended with status {done.returncode}")
    return pickle.loads(done.stdout)


def _peak_mb() -> float:
    # On Linux, getrusage() would count the parent's memory from before exec.
    if _STATUS.exists() and (found := re.search(r"VmHWM:\s*(\d+)", _STATUS.read_text())):
        return int(found[1]) * 1024 / 1e6
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def _restart_peak() -> float | None:
    """Gives freed memory back, so that requests cannot hide in it, and counts from here, where Linux can."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _peak_mb()


def _serving(opener: Opener, job: Job) -> Memory:
    runner = opener()
    runner.activate()
    loading, loaded = _peak_mb(), _restart_peak()
    for request in (job.requests * 2)[:2]:
        runner.run(job, request)
    serving, torch = _peak_mb(), sys.modules.get("torch")
    on_gpu = None
    if torch and torch.cuda.is_initialized():
        on_gpu = sum(map(torch.cuda.max_memory_reserved, range(torch.cuda.device_count()))) / 1e6
    return Memory(max(loading, serving), loaded and max(serving - loaded, 0), on_gpu)


def serve() -> None:
    with stdout_to(2):
        memory = _serving(*pickle.load(sys.stdin.buffer))
    pickle.dump(memory, sys.stdout.buffer)
