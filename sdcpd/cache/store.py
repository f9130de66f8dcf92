"""The cache as the `serve` process holds it, and the routes through which workers reach it."""

from functools import partial

from sdcpd.cache import commit_log
from sdcpd.cache.commit_log import LogStorage
from sdcpd.cache.kv_store import KvStore
from sdcpd.cache.objects import Objects
from sdcpd.cache.references import Reference
from sdcpd.cache.shared_memory import SharedMemory
from sdcpd.protocol import codec
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import Record
from sdcpd.transport.identity import Role
from sdcpd.transport.routes import Call, Route

PAGE_BYTES = 1 << 20


class Store:
    def __init__(
        self, logs: LogStorage, shared_memory: SharedMemory, kv: KvStore | None = None
    ) -> None:
        self.objects, self.kv = Objects(), kv
        self._logs = logs
        self._shared_memory = shared_memory

    def routes(self) -> list[Route]:
        anyone, writers = set(Role), {Role.VERIFIER, Role.ROUTER}
        return [
            Route("PUT", "cache/logs/*/*", writers, self._append, bytes),
            Route("GET", "cache/logs/*/*", writers, self._read),
            Route("POST", "cache/logs/*/*/fence", {Role.ROUTER}, self._fence, Record),
            Route("PUT", "cache/objects/*/*", anyone, self._put, bytes),
            Route("GET", "cache/objects/*/*", anyone, self._get),
            Route("DELETE", "cache/objects/*/*", anyone, self._release),
            *(self.kv.routes(self._object) if self.kv else ()),
        ]

    async def fence(self, log: Reference, epoch: int) -> None:
        await self._logs.transact(partial(commit_log.fence, log=log.key, epoch=epoch))

    async def read(self, log: Reference, start: int = 0, max_bytes: int = 1 << 32) -> list[bytes]:
        return await self._logs.transact(
            partial(commit_log.read, log=log.key, start=start, max_bytes=max_bytes)
        )

    async def _append(self, call: Call, record: bytes) -> None:
        log, index = _reference(call).key, call.number("index")
        epoch = codec.decode(record, Record).epoch
        await self._logs.transact(
            partial(commit_log.append, log=log, index=index, epoch=epoch, record=record)
        )

    async def _read(self, call: Call) -> list[bytes]:
        return await self.read(_reference(call), call.number("from"), PAGE_BYTES)

    async def _fence(self, call: Call, record: Record) -> None:
        await self.fence(_reference(call), record.epoch)

    async def _put(self, call: Call, data: bytes) -> None:
        self.objects.put(_reference(call), data, call.caller.uri)

    async def _get(self, call: Call) -> bytes:
        return self._object(_reference(call))

    def _object(self, reference: Reference) -> bytes:
        data = self.objects.get(reference)
        if data is None:
            data = self._shared_memory.get(reference)
        if data is None:
            raise Problem(Code.NOT_FOUND, "the object does not exist, or its lease has run out")
        return data

    async def _release(self, call: Call) -> None:
        self.objects.release(_reference(call), call.caller.uri)


def _reference(call: Call) -> Reference:
    return Reference.from_key("/".join(call.names))
