"""How many threads this process can keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

# A decoder's step is so short that more threads mostly wait for one another.
MOST_BY_DEFAULT = 8


def default_threads() -> int:
    """One for each physical core that affinity and the cgroup's quota allow."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    return threads_for(cpus, Path("/"))


def threads_for(cpus: set[int], root: Path) -> int:
    cores: set[str] = set()
    for cpu in sorted(cpus):
        cores.add(_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu))
        if len(cores) == MOST_BY_DEFAULT:
            break
    # Rounded down: threads that spin through their quota are stopped for the rest of the period.
    return max(1, min([len(cores), *map(math.floor, _quotas(root))]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[float]:
    """The limit in cores of each cgroup, version 1 or 2, from this process's own up to the top."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, own = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        tops = [mount / controllers, mount / "cpu"] if controllers else [mount]
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(own.lstrip("/"))
        for folder in (top / part for top in tops for part in (group, *group.parents)):
            numbers = " ".join(_read(folder / name) for name in files).split()
            if len(numbers) == 2 and all(map(str.isdecimal, numbers)) and int(numbers[1]):
                yield int(numbers[0]) / int(numbers[1])
