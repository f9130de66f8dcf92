"""What all of a verifier's sessions share."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field

from sdcpd.commit_log.client import CommitLogClient
from sdcpd.engine.scheduler import Scheduler
from sdcpd.errors import InvariantBroken
from sdcpd.objects.client import ObjectClient
from sdcpd.prefix_cache.client.client import PrefixCacheClient
from sdcpd.transport.exchange import Peer
from sdcpd.verifier.tally import Tally


@dataclass(kw_only=True)
class VerifierContext:
    scheduler: Scheduler
    objects: ObjectClient
    commit_log: CommitLogClient
    prefix_cache: PrefixCacheClient | None
    router: Peer
    random_bytes: Callable[[int], bytes]
    # The verifier's load in percent, leaving out the session that asks.
    other_load: Callable[[], int]
    # The count of floats in one row of an image.
    row_width: int
    tally: Tally = field(default_factory=Tally)
    background: set[asyncio.Task[None]] = field(default_factory=set)
    # A bug that makes the verifier's state untrustworthy. The verifier stops, and is replaced.
    broken: InvariantBroken | None = None

    def stop_with(self, error: InvariantBroken) -> None:
        self.broken = error

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs work that no request waits for. It is cancelled when the verifier stops."""
        task = asyncio.create_task(work)
        self.background.add(task)
        task.add_done_callback(self.background.discard)
        return task
