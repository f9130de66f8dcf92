"""The routes through which workers save and load KV."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import partial

from sdcpd.clock import now
from sdcpd.prefix_cache.blocks import Block, Lease, Offer, Search, root_name
from sdcpd.prefix_cache.server.disk_files import Entry
from sdcpd.prefix_cache.server.index import PrefixIndex
from sdcpd.prefix_cache.server.saved_rows import SavedRows
from sdcpd.prefix_cache.server.threads import CacheThreads
from sdcpd.protocol.problems import Code, Problem, from_base64url, to_base64url
from sdcpd.protocol.references import Reference
from sdcpd.transport.identity import Role
from sdcpd.transport.routes import Call, Route

AGEING_PERIOD_S = 10
# How long a read of the disk is waited for, unless `wait_ms` says less. A call ends after 10 s.
MAX_WAIT_S = 8.0


class PrefixCacheServer:
    """Puts a PrefixIndex behind routes. A worker reaches only blocks of its own role.

    Only a block that is nowhere but on the disk is waited for, and its reader says for how long.
    """

    def __init__(self, index: PrefixIndex) -> None:
        self.index = index
        self._threads = CacheThreads(index)
        self.image_rows = SavedRows(index, self._threads)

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

            await self._threads.on_index(work)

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
        await self.catch_up()  # with deleting what expired while the daemon was not running
        while True:
            await asyncio.sleep(AGEING_PERIOD_S)
            await self._threads.on_index(lambda: self.index.age(AGEING_PERIOD_S))

    async def target_kv(
        self, kv_fingerprint: bytes, scope: bytes, tokens: Sequence[int]
    ) -> str | None:
        """Returns a reference to the last block that a verifier could load for `tokens`."""
        root = root_name(Role.VERIFIER, kv_fingerprint, to_base64url(scope))
        blocks = self._using(self.index.tree.find(root, tokens))
        return str(Reference.within(scope, blocks[-1].name)) if blocks else None

    async def clear(self, retired_scopes: Collection[bytes]) -> None:
        """Returns once no tier holds a block. Raises OSError if the files cannot be deleted."""
        await self._threads.clear([to_base64url(scope) for scope in retired_scopes])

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
            self._threads.on_index(partial(self.index.note_use, blocks[-1].name))
        return blocks

    def _entry(self, call: Call) -> Entry:
        scope, name = call.names
        return self.index.entry(name, call.caller.role, scope)

    async def _read(self, call: Call) -> bytes:
        return await self._threads.read(self._entry(call), _wait_s(call))

    async def _discard(self, call: Call) -> None:
        await self._threads.on_index(lambda: self.index.discard(self._entry(call).block.name))

    async def _chain(self, call: Call) -> list[Block]:
        return self.index.tree.chain(self._entry(call).block.name)

    async def _lease(self, call: Call) -> Lease:
        holder = call.caller.uri
        waited_us = 0
        if await self._threads.on_index(lambda: self.index.lease(self._entry(call), holder)):
            started = now()
            await self._read(call)
            waited_us = round(1e6 * (now() - started))
        return Lease(pages=self.index.memory.pages.get(call.names[1]), waited_us=waited_us)

    async def _end_lease(self, call: Call) -> None:
        await self._threads.on_index(partial(self.index.end_lease, call.names[1], call.caller.uri))

    async def catch_up(self) -> None:
        """Gives the disk a few seconds to make the changes that are queued, as before `close`."""
        await self._threads.catch_up()

    def close(self) -> None:
        self._threads.close()
        self.index.close()


def _wait_s(call: Call) -> float:
    return min(call.number("wait_ms") / 1000 or MAX_WAIT_S, MAX_WAIT_S)
