"""The commit log as a verifier reaches it, through the `serve` process."""

from sdcpd.protocol import codec
from sdcpd.protocol.records import Record
from sdcpd.protocol.references import Reference
from sdcpd.transport.exchange import Peer

ATTEMPTS = 5


class CommitLogClient:
    """Appends to and reads the logs that a CommitLogServer holds.

    Repeating an append is harmless, so each call is tried several times before it fails.
    """

    def __init__(self, server: Peer) -> None:
        self._server = server

    async def append(self, log: Reference, index: int, record: Record) -> None:
        """Makes `record` number `index` of the log, or raises Problem."""
        path = f"cache/logs/{log.key}?index={index}"
        await self._server.call("PUT", path, codec.encode(record), attempts=ATTEMPTS)

    async def read(self, log: Reference) -> list[bytes]:
        records: list[bytes] = []
        while page := await self._server.ask(
            list[bytes], "GET", f"cache/logs/{log.key}?from={len(records)}", attempts=ATTEMPTS
        ):
            records += page
        return records
