"""Everything a worker process needs to know, and the environment it must start in."""

import os

from msgspec import Struct

from sdcpd.models.identity import ModelFile

CANNOT_START = 78


class WorkerPlan(Struct, frozen=True, kw_only=True):
    name: str
    credentials: str  # a folder; its certificate gives the role and the URI
    router: str
    model: ModelFile | None  # None for a drafter with lookup only
    context: int
    sessions: int
    threads: int
    kernels: str
    log_level: str
    listener: int  # a socket's descriptor
    arenas: tuple[int, ...] = ()  # descriptors
    own_arena: int | None = None
    # From the verifier's first start, so that a restart need not measure again.
    pass_us: tuple[int, ...] | None = None


def worker_environment() -> dict[str, str]:
    """The C library and OpenMP read these as a process starts. The user's own values win."""
    return {
        # Workers take turns on the same cores, so an idle one's threads must soon stop spinning;
        # but not at once, or they would sleep between the operations of a pass.
        "GOMP_SPINCOUNT": "10000",
        # Huge pages for the KV memory, in which every position of a layer is a page of its own.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "OPENBLAS_NUM_THREADS": "1",
        **os.environ,
    }
