"""The commit log as the `serve` process holds it, and the routes through which peers reach it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sdcpd.commit_log import rules
from sdcpd.commit_log.rules import LogStorage, Transaction
from sdcpd.protocol import codec
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import Ending, Record, RecordGroup
from sdcpd.protocol.references import Reference
from sdcpd.transport.identity import Role
from sdcpd.transport.routes import Call, Route

PAGE_BYTES = 1 << 20

Follower = Callable[[Sequence[Record]], None]


class CommitLogServer:
    """Applies the log's rules for verifiers and routers.

    Verifiers send their records here and never write the storage themselves, so one that is frozen
    holds no lock that a fence would have to wait for. A peer's fence is answered only once it is on
    the disk, and any other record as soon as it is in the log.
    """

    def __init__(self, storage: LogStorage) -> None:
        self._storage = storage
        self._followers: dict[str, Follower] = {}

    def routes(self) -> list[Route]:
        # The spec keeps logs in its multi-level cache, which is why the paths say "cache".
        writers = {Role.VERIFIER, Role.ROUTER}
        return [
            Route("PUT", "cache/logs/*/*", writers, self._append, bytes),
            Route("POST", "cache/logs/*/*", writers, self._append_group, RecordGroup),
            Route("GET", "cache/logs/*/*", writers, self._read),
            Route("POST", "cache/logs/*/*/fence", {Role.ROUTER}, self._fence, Record),
        ]

    async def fence(self, log: Reference, epoch: int) -> None:
        """Fences a log for this process's own router, which does not wait for the disk.

        A loss of power that takes the fence takes that router too, and the next one fences every
        log that is still open, to end it or to go on from it.
        """
        await self._storage.transact(partial(rules.fence, log=log.key, epoch=epoch))

    async def take_over(self, log: Reference) -> int:
        """Fences an earlier router's log above its last epoch, and returns the new one."""
        return await self._storage.transact(partial(rules.take_over, log=log.key))

    async def end(self, log: Reference, epoch: int, ending: Ending) -> None:
        """Fences a log as `fence` does, and marks its request as finished."""
        await self._storage.transact(partial(rules.end, log=log.key, epoch=epoch, ending=ending))

    async def read(self, log: Reference, start: int = 0, max_bytes: int = 1 << 32) -> list[bytes]:
        return await self._storage.transact(
            partial(rules.read, log=log.key, start=start, max_bytes=max_bytes)
        )

    @contextlib.contextmanager
    def followed(self, log: Reference, follower: Follower) -> Iterator[None]:
        """Tells a log's one follower of each append's records once they are in, repeats too."""
        self._followers[log.key] = follower
        try:
            yield
        finally:
            del self._followers[log.key]

    async def _append(self, call: Call, record: bytes) -> None:
        await self._append_group(call, RecordGroup(records=(record,)))

    async def _append_group(self, call: Call, group: RecordGroup) -> None:
        log = Reference.from_path(call.names).key
        first_index = call.number("index")
        decoded = [codec.decode(record, Record) for record in group.records]
        epoch = decoded[0].epoch
        # With one epoch, the rules refuse the first record that is new or none, and never a part.
        if any(record.epoch != epoch for record in decoded):
            raise Problem(Code.MALFORMED, "the records of a group must have one epoch")

        def append_all(transaction: Transaction) -> None:
            for index, record in enumerate(group.records, first_index):
                rules.append(transaction, log, index, epoch, record)

        await self._storage.transact(append_all)
        if any(map(rules.is_fence, decoded)):
            await self._storage.flush()
        elif follower := self._followers.get(log):
            # After this handler, so that the verifier does not wait while the client is served.
            asyncio.get_running_loop().call_soon(follower, decoded)

    async def _read(self, call: Call) -> list[bytes]:
        return await self.read(Reference.from_path(call.names), call.number("from"), PAGE_BYTES)

    async def _fence(self, call: Call, record: Record) -> None:
        await self.fence(Reference.from_path(call.names), record.epoch)
        await self._storage.flush()
