"""The router's view of a session's commit log."""

import asyncio
from collections.abc import Sequence

from sdcpd.protocol.digests import extend_digest, prompt_digest
from sdcpd.protocol.messages import Contract
from sdcpd.protocol.records import Ending, read_records
from sdcpd.protocol.references import Reference
from sdcpd.store import Store


class LogReader:
    """What the log said at the last `catch_up`. A log only grows, so each record is read once."""

    def __init__(
        self, store: Store, log: Reference, contract: Contract, prompt: Sequence[int]
    ) -> None:
        self.round = 0
        self.tokens: list[int] = []
        self.ending: Ending | None = None
        self._store = store
        self._log = log
        self._contract = contract
        self._prompt = prompt
        self._num_records = 0
        self._reading = asyncio.Lock()

    @property
    def digest(self) -> bytes:
        return extend_digest(prompt_digest(self._contract, self._prompt), self.tokens)

    async def catch_up(self) -> None:
        async with self._reading:
            stored = await self._store.commit_log.read(self._log, self._num_records)
            records = list(read_records(stored))
            commits = [record for record in records if record.round]
            self.ending = self.ending or next((r.x_end for r in records if r.x_end), None)
            self._num_records += len(stored)
            self.round += len(commits)
            self.tokens += [token for commit in commits for token in commit.emitted]
