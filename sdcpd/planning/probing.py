"""Asks a probe what only llama.cpp can tell about this machine.

Starting llama.cpp opens the GPU's driver, and asking a GPU about its memory holds hundreds of
megabytes there until the process ends. So a child asks, and ends. These functions wait for it, and
must be called off the event loop.
"""

import asyncio
import functools
from dataclasses import dataclass
from typing import Any, Literal

from sdcpd.errors import UserError
from sdcpd.processes.child import ChildEnded, Launch, started
from sdcpd.processes.environment import worker_environment

# A driver that has gone to sleep takes seconds to wake.
ANSWER_LIMIT_S = 60


@dataclass(frozen=True)
class Build:
    """What the installed llama.cpp and our kernels can do on this machine."""

    has_gpu: bool
    # The best variant of our kernels that this processor runs, if there is any.
    best_variant: str | None
    # It changes with either of the two binaries.
    digest: bytes


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "dedicated", "integrated"]
    free_bytes: int
    total_bytes: int


def ask_probe(question: str, *arguments: object, limit_s: float = ANSWER_LIMIT_S) -> Any:
    """Returns the answer to one of the questions in `probe/main.py`. Raises UserError."""

    async def ask() -> Any:
        launch = Launch("sdcpd.probe.main", (question, arguments), (), worker_environment())
        async with started(launch) as probe:
            with probe.watched(limit_s, limit_s):
                return await probe.receive()

    try:
        return asyncio.run(ask())
    except (ChildEnded, OSError) as error:
        raise UserError(
            f"The process that tries llama.cpp on this machine failed: {error}"
        ) from None


@functools.cache
def installed_build() -> Build:
    build: Build = ask_probe("build")
    return build


def has_gpu() -> bool:
    return installed_build().has_gpu
