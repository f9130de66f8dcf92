"""How many threads and how much memory this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def _cgroup_limits(name: str) -> Iterator[list[int]]:
    """The numbers in this cgroup v2 file, for our group and each one above it that sets a limit."""
    try:
        own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    except OSError:
        return
    for group in (Path(own), *Path(own).parents):
        try:
            yield [int(word) for word in (CGROUPS / group / name).read_text().split()]
        except (OSError, ValueError):  # absent, or "max"
            continue


def default_threads() -> int:
    """Physical cores: a second thread on a core adds waiting, not memory bandwidth."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    limits += [quota // period for quota, period in _cgroup_limits("cpu.max")]
    return max(1, min(limits))


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *(n for (n,) in _cgroup_limits("memory.max"))])
