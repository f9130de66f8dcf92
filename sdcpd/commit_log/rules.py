"""The rules of a commit log (section 6.8), apart from where its bytes are kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from sdcpd.protocol import codec
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import Ending, Record

T = TypeVar("T")


@dataclass(frozen=True)
class Tail:
    """The end of a log: how many records it has, and the lowest epoch that may still append."""

    length: int = 0
    epoch: int = 0


class Transaction(Protocol):
    """Access to every log, during which nobody else reads or writes one."""

    def tail(self, log: str) -> Tail: ...
    def record(self, log: str, index: int) -> bytes: ...
    def add(self, log: str, record: bytes, tail: Tail) -> None:
        """Stores the record and the tail that it makes."""


class LogStorage(Protocol):
    """Where the logs are kept."""

    async def transact(self, work: Callable[[Transaction], T]) -> T:
        """Runs `work` alone, and returns once its changes would outlive any process."""

    async def flush(self) -> None:
        """Returns once the changes made so far are on the disk."""


def is_fence(record: Record) -> bool:
    """Returns whether the record holds nothing but an epoch."""
    return record == Record(epoch=record.epoch)


def append(transaction: Transaction, log: str, index: int, epoch: int, record: bytes) -> None:
    """Makes `record` number `index` of the log, unless it is that already, or raises Problem."""
    tail = transaction.tail(log)
    # A writer that got no answer repeats its append, and must learn that the first one landed.
    if index < tail.length and transaction.record(log, index) == record:
        return
    if epoch < tail.epoch:
        raise Problem(Code.STALE_EPOCH, f"the log is fenced at epoch {tail.epoch}")
    if index != tail.length:
        raise Problem(Code.CONFLICT, f"the log has {tail.length} records, not {index}")
    transaction.add(log, record, Tail(index + 1, epoch))


def fence(transaction: Transaction, log: str, epoch: int) -> None:
    """Shuts out the writers of every earlier epoch, by appending a fence if one is needed."""
    tail = transaction.tail(log)
    if epoch > tail.epoch:
        transaction.add(log, codec.encode(Record(epoch=epoch)), Tail(tail.length + 1, epoch))


def take_over(transaction: Transaction, log: str) -> int:
    """Shuts out every writer so far, and returns the new epoch.

    An empty log may have lost its records, so it too counts as having had a first epoch.
    """
    epoch = max(1, transaction.tail(log).epoch) + 1
    fence(transaction, log, epoch)
    return epoch


def end(transaction: Transaction, log: str, epoch: int, ending: Ending) -> None:
    """Shuts out the writers before `epoch`, and records the ending that they did not."""
    fence(transaction, log, epoch)
    tail = transaction.tail(log)
    record = codec.encode(Record(epoch=tail.epoch, x_end=ending))
    append(transaction, log, tail.length, tail.epoch, record)


def read(transaction: Transaction, log: str, start: int, max_bytes: int) -> list[bytes]:
    """Returns the records from `start` on, ending with the one that passes `max_bytes`."""
    records: list[bytes] = []
    for index in range(start, transaction.tail(log).length):
        records.append(transaction.record(log, index))
        max_bytes -= len(records[-1])
        if max_bytes <= 0:
            break
    return records
