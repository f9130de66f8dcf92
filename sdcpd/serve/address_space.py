"""Running within a limit on the address space, as `ulimit -v` or systemd's LimitAS sets one."""

import contextlib
import ctypes
import errno
import logging
import os
import platform
import resource
from collections.abc import Iterator

from sdcpd.errors import UserError
from sdcpd.sizes import show_size

M_ARENA_MAX = -8  # from glibc's malloc.h

log = logging.getLogger(__name__)


@contextlib.contextmanager
def within_address_space() -> Iterator[None]:
    """If there is a limit, reserves less of it, and names it when the block runs out of memory."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        yield
        return
    cause = f"`ulimit -v` or LimitAS gives each process {show_size(limit)} of address space"
    log.warning("%s. A model that needs more cannot be loaded.", cause)
    if platform.libc_ver()[0] == "glibc":
        # It would reserve 64 MiB for each thread. The variable is for the children.
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
        os.environ.setdefault("MALLOC_ARENA_MAX", "1")
    try:
        yield
    except Exception as error:
        if not _is_lack_of_memory(error):
            raise
        raise UserError(f"Memory ran out, because {cause}. Raise that limit.") from None


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_lack_of_memory, error.exceptions))
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or str(error) == "can't start new thread"
