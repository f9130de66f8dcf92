"""How many threads and how much context this machine can bear."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from sdcpd.errors import ConfigurationError
from sdcpd.models.identity import ModelFile

MAX_DEFAULT_CONTEXT = 32_768
MIN_DEFAULT_CONTEXT = 2048
PROCESS_BYTES = 200 << 20

log = logging.getLogger(__name__)


def _cgroup_limits(name: str) -> Iterator[list[int]]:
    """The numbers in this cgroup v2 file, for our group and each one above it that sets a limit."""
    try:
        own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    except OSError:
        return
    for group in (Path(own), *Path(own).parents):
        try:
            yield [int(word) for word in ("/sys/fs/cgroup" / group / name).read_text().split()]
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


def choose_context(asked: int, models: Sequence[ModelFile], memory_bytes: int) -> int:
    """For the first of `models`, given that all are loaded. `asked` is 0 for the default."""
    target = models[0]
    if asked == 1 or asked > target.trained_context:
        raise ConfigurationError(
            f"context must be from 2 to {target.trained_context} for {target.name}."
        )
    if asked:
        return asked
    wanted = min(target.trained_context, MAX_DEFAULT_CONTEXT)
    spare_bytes = memory_bytes - sum(model.file_bytes + PROCESS_BYTES for model in models)
    affordable = spare_bytes // max(1, sum(model.kv_bytes_per_token for model in models))
    context = min(wanted, max(MIN_DEFAULT_CONTEXT, affordable // 256 * 256))
    if context < wanted:
        log.warning("Memory is short: the context is %d tokens, not %d.", context, wanted)
    return context
