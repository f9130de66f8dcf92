"""Objects as a worker sees them: shared memory where it has some, and the store for the rest."""

import contextlib
from typing import Any, cast

from sdcpd.objects.shared_memory import SharedMemory
from sdcpd.protocol import codec
from sdcpd.protocol.messages import Tokens
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.references import Reference
from sdcpd.transport.exchange import Peer

ATTEMPTS = 5


class ObjectClient:
    """Puts and gets a worker's objects, through shared memory if it can and else the store."""

    def __init__(self, store: Peer, shared_memory: SharedMemory) -> None:
        self._store = store
        self._shared_memory = shared_memory

    async def put(self, stem: Reference, data: bytes) -> Reference:
        """Stores an object under our lease, in the fastest tier with room. Returns its name."""
        if reference := self._shared_memory.put(stem, data):
            return reference
        return await self.upload(stem, data)

    async def upload(self, stem: Reference, data: bytes) -> Reference:
        """Does what `put` does, but never through shared memory."""
        await self._store.call("PUT", f"cache/objects/{stem.key}", data, attempts=ATTEMPTS)
        return stem

    async def end_lease(self, reference: Reference) -> None:
        if not self._shared_memory.end_lease(reference):
            with contextlib.suppress(Problem):  # the lease will run out by itself
                await self._store.call("DELETE", f"cache/objects/{reference.key}", attempts=1)

    async def get(self, reference: Reference) -> bytes:
        if (data := self._shared_memory.get(reference)) is not None:
            return data
        return await self._store.call("GET", f"cache/objects/{reference.key}", attempts=ATTEMPTS)

    async def tokens(self, given: tuple[int, ...] | str, scope: bytes) -> tuple[int, ...]:
        """Returns the tokens of a member that holds either them or a reference to them."""
        if not isinstance(given, str):
            return given
        try:
            data = await self.get(Reference.parse(given, scope))
            return codec.decode(data, cast(type[Any], Tokens))  # type: ignore[no-any-return]
        except Problem as problem:
            code = problem.code if problem.code.is_temporary else Code.UNUSABLE
            raise Problem(code, f"the referenced tokens cannot be read: {problem}") from None
