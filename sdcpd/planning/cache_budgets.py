"""Opens the KV cache with budgets that suit the machine."""

import shutil

from sdcpd.config.settings import Config
from sdcpd.objects.shared_memory import has_files_in_memory
from sdcpd.planning.hardware import available_bytes
from sdcpd.prefix_cache.memory_tier import MemoryTier
from sdcpd.prefix_cache.server.disk_tier import DiskTier
from sdcpd.prefix_cache.server.index import PrefixIndex

MEMORY_SHARE = 1 / 16
MAX_DEFAULT_MEMORY_BYTES = 4 << 30
DISK_SHARE = 1 / 10
MAX_DEFAULT_DISK_BYTES = 20 << 30


def memory_budget(config: Config) -> int:
    default = min(round(MEMORY_SHARE * available_bytes()), MAX_DEFAULT_MEMORY_BYTES)
    return default if config.cache_memory == "auto" else config.cache_memory


def disk_use(config: Config) -> tuple[int, int]:
    """Returns the bytes that the disk tier holds, and its budget."""
    state = config.state_path
    held = sum(path.stat().st_size for path in state.glob("cache/blocks/*"))
    # What the cache holds already counts as free, or the budget would shrink at each start.
    free = shutil.disk_usage(state).free + held
    default = min(round(DISK_SHARE * free), MAX_DEFAULT_DISK_BYTES)
    return held, default if config.cache_disk == "auto" else config.cache_disk


def open_prefix_index(config: Config) -> PrefixIndex:
    disk = DiskTier(config.state_path / "cache", disk_use(config)[1])
    # Where shared memory is a temporary file, it must hold no KV that may not be on the disk.
    is_shared = has_files_in_memory() or config.cache_disk != 0
    memory = MemoryTier(memory_budget(config), is_shared)
    return PrefixIndex(memory, disk, 3600 * config.cache_hours)
