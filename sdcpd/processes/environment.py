"""The environment in which a process that runs a model must start."""

import os


def worker_environment() -> dict[str, str]:
    """Returns the environment for a process that computes, in which the user's own values win.

    These variables are for the C library and OpenMP, which read them only as a process starts.
    """
    return {
        # Workers take turns on the same cores, so an idle one's threads must soon stop spinning;
        # but not at once, or they would sleep between the operations of a pass.
        "GOMP_SPINCOUNT": "10000",
        # Huge pages for the KV memory, in which every position of a layer is a page of its own.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "OPENBLAS_NUM_THREADS": "1",
        **os.environ,
    }
