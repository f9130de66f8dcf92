"""The LMDB database that holds every commit log.

Format 1 has three databases:
  meta     "format" -> "1"
  tails    log key -> big-endian uint32 length, uint32 epoch, uint64 Unix time of the last append
  records  log key, 0x00, big-endian uint32 index -> the record's CBOR
"""

import contextlib
import logging
import struct
import time
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import lmdb

from sdcpd.commit_log.rules import Tail, is_fence
from sdcpd.errors import UserError
from sdcpd.lmdb_damage import DATA_FILE, find_damage
from sdcpd.protocol import codec
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import Ending, Record

FORMAT = b"1"
DATABASES = (b"meta", b"tails", b"records")
# About the first record of a long prompt, so that a disk which takes a probe can take a request.
PROBE_BYTES = 64 << 10
MAX_EPOCH = (1 << 32) - 1
_TAIL = struct.Struct(">IIQ")
# After any other error LMDB has dropped the transaction, and the file is as it was before.
_DAMAGE_ERRORS = (
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
)

logger = logging.getLogger(__name__)


class _Damaged(Exception):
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

    def check(self) -> None:
        """Raises _Damaged unless every log can be closed, and every record deleted in its time."""
        try:
            logs = self.time_stamps()
            listed = (_record_key(log, n) for log in logs for n in range(self.tail(log).length))
            stored = self._handle.cursor(self._records).iternext(values=False)
            if any(wanted != found for wanted, found in zip_longest(listed, stored)):
                raise _Damaged("the records are not the ones that the logs list")
            for log in logs:
                if self.ending(log) is None and self.tail(log).epoch == MAX_EPOCH:
                    raise _Damaged("an open log cannot be fenced")
        except (UnicodeDecodeError, struct.error, Problem) as error:
            raise _Damaged(f"a log cannot be read: {error}") from None


def _record_key(log: str, index: int) -> bytes:
    return log.encode() + b"\0" + index.to_bytes(4, "big")


class LogFile:
    """Opens the database only once it is known to be sound, and knows whether it can be written.

    A transaction that has ended is with the operating system, so it outlives this process. Unless
    `flushes_each_commit`, it reaches the disk at the next `flush`, and LMDB then warns that a loss
    of power may damage the whole file. No request outlives this process, so a damaged file is
    deleted and an empty one takes its place. A file of a later format, or one that cannot be opened
    for any other reason than damage, is left as it is.

    Every method blocks. Transactions must come one at a time, but `flush` may run beside them.
    """

    def __init__(self, folder: Path, map_bytes: int, flushes_each_commit: bool) -> None:
        # Why the last write or flush failed, until a probe succeeds.
        self.failure: str | None = None
        # Once set, nothing more is read or written until the file has been replaced.
        self._is_damaged = False
        self._folder = folder
        self._map_bytes = map_bytes
        self._flushes_each_commit = flushes_each_commit
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            try:
                self._open()
            except _Damaged as damage:
                self._delete_damaged(str(damage))
                self._open()
        except (lmdb.Error, _Damaged) as error:
            raise UserError(
                f"The commit logs in {folder} cannot be opened ({error}). Check the disk, or move "
                "that folder away. No running request depends on it."
            ) from None

    def _open(self) -> None:
        if damage := find_damage(self._folder):
            raise _Damaged(damage)
        with contextlib.ExitStack() as on_failure:
            try:
                self._environment = lmdb.open(
                    str(self._folder),
                    map_size=self._map_bytes,
                    max_dbs=len(DATABASES),
                    mode=0o600,
                    sync=self._flushes_each_commit,
                    lib_version=0,
                )
                on_failure.callback(self._environment.close)
                self._open_databases()
            except _DAMAGE_ERRORS as error:
                if isinstance(error, lmdb.InvalidError) and self._is_of_later_lmdb():
                    raise self._later_format("the layout of LMDB 1.0") from None
                raise _Damaged(str(error)) from None
            on_failure.pop_all()
        self._last_flushed = 0

    def _open_databases(self) -> None:
        self._meta = self._environment.open_db(b"meta")
        with self._environment.begin(self._meta, write=True) as handle:
            handle.put(b"format", FORMAT, overwrite=False)
            found = bytes(handle.get(b"format", b""))
        if not found.isdigit():
            raise _Damaged("it names no format")
        if found != FORMAT:
            raise self._later_format(f"format {found.decode()}")
        self._tails = self._environment.open_db(b"tails")
        self._records = self._environment.open_db(b"records")
        has_flags = any(any(db.flags().values()) for db in (self._meta, self._tails, self._records))
        if has_flags or self._environment.stat()["entries"] != len(DATABASES):
            raise _Damaged("its databases are not those of its format")
        with self._environment.begin() as handle:
            FileTransaction(handle, self._tails, self._records).check()

    def _is_of_later_lmdb(self) -> bool:
        """Returns whether the file is in LMDB 1.0's layout, which LMDB 0.9 calls invalid."""
        try:
            lmdb.open(str(self._folder), readonly=True, lock=False, lib_version=1).close()
        except _DAMAGE_ERRORS:
            return False
        return True

    def _later_format(self, name: str) -> UserError:
        return UserError(
            f"The commit logs in {self._folder} have {name}, from a newer sdcpd. "
            "Upgrade, move that folder away, or choose another --state-dir."
        )

    def _delete_damaged(self, damage: str) -> None:
        path = self._folder / DATA_FILE
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            logger.warning(
                "The commit logs were damaged (%s), as a loss of power can leave them. "
                "%s has been deleted, and the logs start empty.",
                damage,
                path,
            )

    @contextlib.contextmanager
    def transaction(self) -> Iterator[FileTransaction]:
        """Stores all that the block writes, or raises Problem and stores none of it."""
        with self._noting_failure(), self._environment.begin(write=True) as handle:
            yield FileTransaction(handle, self._tails, self._records)

    def flush(self) -> None:
        """Returns once every transaction that had ended is on the disk. Raises Problem."""
        with self._noting_failure():
            last = self._environment.info()["last_txnid"]
            if last == self._last_flushed:
                return
            try:
                self._environment.sync(True)
            except lmdb.Error:
                # Linux forgets the pages that it could not write, and the next flush succeeds.
                self._is_damaged = True
                raise
            self._last_flushed = last

    def probe(self) -> None:
        """Tries a write and a flush, and clears `failure` if they work. Raises Problem if not.

        A damaged file is first swapped for an empty one, so nothing else may be running.
        """
        if self._is_damaged:
            self._replace()
        with self._noting_failure():
            with self._environment.begin(self._meta, write=True) as handle:
                handle.put(b"probe", bytes(PROBE_BYTES))
            with self._environment.begin(self._meta, write=True) as handle:
                handle.delete(b"probe")
        self.flush()
        self.failure = None
        logger.info("The commit log can be written again.")

    def _replace(self) -> None:
        self._environment.close()
        try:
            self._delete_damaged(str(self.failure))
            self._open()
        except (OSError, lmdb.Error, _Damaged) as error:
            raise Problem(Code.STORAGE_FAILED, str(error)) from None
        self._is_damaged = False

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        if self._is_damaged:
            raise Problem(Code.STORAGE_FAILED, self.failure or "the commit log is damaged")
        try:
            yield
        except lmdb.Error as error:
            failure = f"the commit log cannot be written: {error}"
            if self.failure is None:
                logger.warning("Requests fail because %s. Check %s.", failure, self._folder)
            self.failure = failure
            if isinstance(error, _DAMAGE_ERRORS):
                self._is_damaged = True
            raise Problem(Code.STORAGE_FAILED, failure) from None

    def close(self) -> None:
        with contextlib.suppress(Problem):
            self.flush()
        self._environment.close()
