"""How commit logs are laid out in LMDB.

Format 1 has three databases:
  meta     "format" -> "1"
  tails    log key -> big-endian uint32 length, uint32 epoch, uint64 Unix time of the last append
  records  log key, 0x00, big-endian uint32 index -> the record's CBOR
"""

import struct
import time
from itertools import zip_longest
from typing import Any

import lmdb

from sdcpd.commit_log.rules import Tail, is_fence
from sdcpd.protocol import codec
from sdcpd.protocol.problems import Problem
from sdcpd.protocol.records import Ending, Record

FORMAT = b"1"
DATABASES = (b"meta", b"tails", b"records")
MAX_EPOCH = (1 << 32) - 1
_TAIL = struct.Struct(">IIQ")


class Damaged(Exception):
    """The file's bytes are not ones that sdcpd wrote."""


class FileTransaction:
    """Implements the rules' Transaction, and adds what is needed to close and delete logs."""

    def __init__(self, handle: lmdb.Transaction, tails: Any, records: Any) -> None:
        self._handle = handle
        self._tails = tails
        self._records = records

    def tail(self, log: str) -> Tail:
        stored = self._handle.get(log.encode(), db=self._tails)
        if stored is None:
            return Tail()
        length, epoch, _ = _TAIL.unpack(stored)
        return Tail(length, epoch)

    def record(self, log: str, index: int) -> bytes:
        return bytes(self._handle.get(_record_key(log, index), b"", db=self._records))

    def add(self, log: str, record: bytes, tail: Tail) -> None:
        self._handle.put(_record_key(log, tail.length - 1), record, db=self._records)
        self.put_tail(log, tail, int(time.time()))

    def put_tail(self, log: str, tail: Tail, time_stamp: int) -> None:
        stored = _TAIL.pack(tail.length, tail.epoch, time_stamp)
        self._handle.put(log.encode(), stored, db=self._tails)

    def time_stamps(self) -> dict[str, int]:
        """Returns the Unix time of each log's last append, in the order of the logs' keys."""
        return {
            bytes(key).decode(): _TAIL.unpack(value)[2]
            for key, value in self._handle.cursor(self._tails)
        }

    def ending(self, log: str) -> Ending | None:
        """Returns how the log's session ended, if it has. Fences may follow its last record."""
        for index in reversed(range(self.tail(log).length)):
            record = codec.decode(self.record(log, index), Record)
            if not is_fence(record):
                return record.x_end
        return None

    def delete(self, log: str) -> int:
        """Deletes a log, and returns how many records it had."""
        length = self.tail(log).length
        for index in range(length):
            self._handle.delete(_record_key(log, index), db=self._records)
        self._handle.delete(log.encode(), db=self._tails)
        return length

    def copy_to(self, other: "FileTransaction", log: str, time_stamp: int) -> None:
        tail = self.tail(log)
        for index in range(tail.length):
            other._handle.put(_record_key(log, index), self.record(log, index), db=other._records)
        other.put_tail(log, tail, time_stamp)

    def check(self) -> None:
        """Raises Damaged unless every log can be closed, and every record deleted in its time."""
        try:
            logs = self.time_stamps()
            listed = (_record_key(log, n) for log in logs for n in range(self.tail(log).length))
            stored = self._handle.cursor(self._records).iternext(values=False)
            if any(wanted != found for wanted, found in zip_longest(listed, stored)):
                raise Damaged("the records are not the ones that the logs list")
            for log in logs:
                if self.ending(log) is None and self.tail(log).epoch == MAX_EPOCH:
                    raise Damaged("an open log cannot be fenced")
        except (UnicodeDecodeError, struct.error, Problem) as error:
            raise Damaged(f"a log cannot be read: {error}") from None


def _record_key(log: str, index: int) -> bytes:
    return log.encode() + b"\0" + index.to_bytes(4, "big")
