"""One model in memory: the requests that hold it, and how long it stays without any."""

import asyncio
import contextlib
import math

from sdcpd.clock import now
from sdcpd.serve.hosting.deployer import AnyDeployment


class Resident:
    """A deployment from the start of its loading to the end of its workers.

    Only the ModelLoader changes it. Requests may take hold while it `is_available`, and once it
    `is_leaving` their number can only fall.
    """

    def __init__(self, deployment: AnyDeployment, keep_s: float) -> None:
        self.deployment = deployment
        # How long it stays after its last request. A request may change that.
        self.keep_s = keep_s
        self.is_loading = True
        self.is_leaving = False
        self.num_holders = 0
        self.last_used = now()
        self._changed = asyncio.Event()

    @property
    def is_available(self) -> bool:
        return self.deployment.is_ready and not (self.is_loading or self.is_leaving)

    @property
    def is_busy(self) -> bool:
        return self.is_loading or self.num_holders > 0

    @property
    def seconds_left(self) -> float:
        """The time until it is unloaded, if no further request comes."""
        return self.keep_s if self.is_busy else self.last_used + self.keep_s - now()

    @property
    def is_expired(self) -> bool:
        return not self.is_busy and self.seconds_left <= 0

    def finish_loading(self) -> None:
        self.is_loading = False
        self.last_used = now()

    def leave(self) -> None:
        self.is_leaving = True
        self._note_change()

    def hold(self) -> None:
        self.num_holders += 1

    def let_go(self) -> None:
        self.num_holders -= 1
        self.last_used = now()
        self._note_change()

    def keep_for(self, seconds: float) -> None:
        self.keep_s = seconds
        self._note_change()

    def _note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def until_unheld(self) -> None:
        while self.num_holders:
            await self._changed.wait()

    async def until_expired_or_leaving(self) -> None:
        while not (self.is_expired or self.is_leaving):
            has_deadline = not self.is_busy and self.keep_s < math.inf
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self.seconds_left if has_deadline else None):
                    await self._changed.wait()
