"""The routes through which workers save and load KV."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sdcpd.prefix_cache.blocks import Block, Lease, Offer, Search, root_name
from sdcpd.prefix_cache.server.disk_tier import Entry
from sdcpd.prefix_cache.server.index import PrefixIndex
from sdcpd.protocol.problems import Code, Problem, from_base64url, to_base64url
from sdcpd.protocol.references import Reference
from sdcpd.transport.identity import Role
from sdcpd.transport.routes import Call, Route

AGEING_PERIOD_S = 10

T = TypeVar("T")


class PrefixCacheServer:
    """Puts a PrefixIndex behind routes. A worker reaches only blocks of its own role.

    All that may wait for the disk runs on one thread. Searches come before a request's first
    token, so they are answered from memory, on the event loop, whatever that thread is doing.
    Leases run on that thread, so loading a block, even from shared memory, waits for any write.
    """

    def __init__(self, index: PrefixIndex) -> None:
        self.index = index
        self._thread = ThreadPoolExecutor(1, "kv-cache")

    def routes(self, read_object: Callable[[Reference], bytes]) -> list[Route]:
        async def add(call: Call, offer: Offer) -> None:
            role = call.caller.role
            (scope,) = call.names
            staged = Reference.parse(offer.data, from_base64url(scope))
            root = root_name(role, offer.kv_fingerprint, scope)

            def work() -> None:
                data = read_object(staged)
                if len(data) != offer.block.size or not data:
                    raise Problem(Code.UNUSABLE, "the block's bytes do not have its size")
                self.index.add(offer.block, data, root, role, scope)

            await self._run(work)

        workers = {Role.VERIFIER, Role.DRAFTER}
        return [
            Route("POST", "cache/kv/*", workers, add, Offer),
            Route("POST", "cache/kv/*/search", workers, self._search, Search),
            Route("POST", "cache/kv/*/checkpoint", workers, self._search_checkpoint, Search),
            Route("GET", "cache/kv/*/*", workers, self._read),
            Route("DELETE", "cache/kv/*/*", workers, self._discard),
            Route("GET", "cache/kv/*/*/chain", workers, self._chain),
            Route("PUT", "cache/kv/*/*/lease", workers, self._lease),
            Route("DELETE", "cache/kv/*/*/lease", workers, self._end_lease),
        ]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(AGEING_PERIOD_S)
            await self._run(lambda: self.index.age(AGEING_PERIOD_S))

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def target_kv(
        self, kv_fingerprint: bytes, scope: bytes, tokens: Sequence[int]
    ) -> str | None:
        """Returns a reference to the last block that a verifier could load for `tokens`."""
        root = root_name(Role.VERIFIER, kv_fingerprint, to_base64url(scope))
        blocks = self._using(self.index.tree.find(root, tokens))
        return str(Reference.within(scope, blocks[-1].name)) if blocks else None

    async def clear(self, retired_scopes: Collection[bytes]) -> None:
        await self._run(lambda: self.index.clear([to_base64url(s) for s in retired_scopes]))

    async def _search(self, call: Call, search: Search) -> list[Block]:
        return self._using(self.index.tree.find(self._root(call, search), search.tokens))

    async def _search_checkpoint(self, call: Call, search: Search) -> list[Block]:
        return self._using(self.index.tree.find_checkpoint(self._root(call, search), search.tokens))

    def _root(self, call: Call, search: Search) -> str:
        if not self.index.is_on:
            raise Problem(Code.UNUSABLE, "no KV is kept here")
        return root_name(call.caller.role, search.kv_fingerprint, call.names[0])

    def _using(self, blocks: list[Block]) -> list[Block]:
        if blocks:
            # Nobody waits for this, but it runs before any later block can evict the chain.
            loop = asyncio.get_running_loop()
            loop.run_in_executor(self._thread, self.index.note_use, blocks[-1].name)
        return blocks

    async def _with_entry(self, call: Call, work: Callable[[Entry], T]) -> T:
        scope, name = call.names
        return await self._run(lambda: work(self.index.entry(name, call.caller.role, scope)))

    async def _read(self, call: Call) -> bytes:
        return await self._with_entry(call, self.index.read)

    async def _discard(self, call: Call) -> None:
        await self._with_entry(call, lambda entry: self.index.discard(entry.block.name))

    async def _chain(self, call: Call) -> list[Block]:
        scope, name = call.names
        self.index.entry(name, call.caller.role, scope)
        return self.index.tree.chain(name)

    async def _lease(self, call: Call) -> Lease:
        pages = await self._with_entry(call, lambda e: self.index.lease(e, call.caller.uri))
        return Lease(pages=pages)

    async def _end_lease(self, call: Call) -> None:
        await self._run(lambda: self.index.end_lease(call.names[1], call.caller.uri))

    def close(self) -> None:
        self._thread.shutdown()
        self.index.close()
