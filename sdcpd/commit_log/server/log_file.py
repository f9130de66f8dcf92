"""The LMDB file that holds every commit log."""

import contextlib
import logging
import os
from collections.abc import Container, Iterator
from pathlib import Path

import lmdb

from sdcpd.commit_log.server.file_format import DATABASES, FORMAT, Damaged, FileTransaction
from sdcpd.errors import UserError
from sdcpd.lmdb_damage import DAMAGE_ERRORS, DATA_FILE, find_damage, map_size
from sdcpd.protocol.problems import Code, Problem

LOCK_FILE = "lock.mdb"
# What is written while the file is made anew.
COPY_FILE = "copy.mdb"
# About the first record of a long prompt, so that a disk which takes a probe can take a request.
PROBE_BYTES = 64 << 10

logger = logging.getLogger(__name__)


class LogFile:
    """Opens the database only once it is known to be sound, and knows whether it can be written.

    A transaction that has ended is with the operating system, so it outlives this process. Unless
    `flushes_each_commit`, it reaches the disk at the next `flush`, and LMDB then warns that a loss
    of power may damage the whole file. A file in which a check finds damage is deleted, and an
    empty one takes its place: a session that is resumed without its log begins again at its first
    token. No error alone deletes anything, and a file of a later format is left as it is.

    Every method blocks. They must be called one at a time, but `flush` may run beside transactions.
    """

    def __init__(self, folder: Path, map_bytes: int, flushes_each_commit: bool) -> None:
        # Why the last write failed, until a probe succeeds.
        self.failure: str | None = None
        # Why a flush failed, until the file has been rewritten. Linux forgets that it has yet to
        # write the pages of such a flush, so no later one would bring them to the disk.
        self.flush_failure: str | None = None
        # Once set, nothing more is read or written until the file has been checked.
        self._needs_check = False
        self._folder = folder
        self._map_bytes = map_bytes
        self._flushes_each_commit = flushes_each_commit
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            (folder / COPY_FILE).unlink(missing_ok=True)
            self._open_or_replace()
        except (OSError, lmdb.Error, Damaged) as error:
            advice = "Check the disk, or move that folder away. Background answers then begin anew."
            if isinstance(error, lmdb.MemoryError):
                advice = "The process has no room to map them. Raise `ulimit -v` or LimitAS."
            raise UserError(
                f"The commit logs in {folder} cannot be opened ({error}). {advice}"
            ) from None

    def _open_or_replace(self) -> None:
        try:
            self._check_and_open()
        except Damaged as damage:
            self._delete_damaged(str(damage))
            self._check_and_open()

    def _check_and_open(self) -> None:
        if damage := find_damage(self._folder):
            raise Damaged(damage)
        self._open(checks_logs=True)

    def _open(self, checks_logs: bool) -> None:
        with contextlib.ExitStack() as on_failure:
            try:
                self._environment = self._map(self._folder)
                on_failure.callback(self._environment.close)
                self._open_databases()
                if checks_logs:
                    with self._environment.begin() as handle:
                        FileTransaction(handle, self._tails, self._records).check()
            except DAMAGE_ERRORS as error:
                if isinstance(error, lmdb.InvalidError) and self._is_of_later_lmdb():
                    raise self._later_format("the layout of LMDB 1.0") from None
                raise Damaged(str(error)) from None
            on_failure.pop_all()
        self._last_flushed = 0

    def _map(self, path: Path, is_copy: bool = False) -> lmdb.Environment:
        return lmdb.open(
            str(path),
            subdir=not is_copy,
            lock=not is_copy,
            map_size=map_size(self._folder, self._map_bytes),
            max_dbs=len(DATABASES),
            mode=0o600,
            sync=self._flushes_each_commit,
            lib_version=0,
        )

    def _open_databases(self) -> None:
        self._meta = self._environment.open_db(b"meta")
        with self._environment.begin(self._meta, write=True) as handle:
            handle.put(b"format", FORMAT, overwrite=False)
            found = bytes(handle.get(b"format", b""))
        if not found.isdigit():
            raise Damaged("it names no format")
        if found != FORMAT:
            raise self._later_format(f"format {found.decode()}")
        self._tails = self._environment.open_db(b"tails")
        self._records = self._environment.open_db(b"records")
        has_flags = any(any(db.flags().values()) for db in (self._meta, self._tails, self._records))
        if has_flags or self._environment.stat()["entries"] != len(DATABASES):
            raise Damaged("its databases are not those of its format")

    def _is_of_later_lmdb(self) -> bool:
        """Returns whether the file is in LMDB 1.0's layout, which LMDB 0.9 calls invalid."""
        try:
            lmdb.open(str(self._folder), readonly=True, lock=False, lib_version=1).close()
        except DAMAGE_ERRORS:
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
        if self.flush_failure is None and last != self._last_flushed:
            try:
                self._environment.sync(True)
                self._last_flushed = last
            except lmdb.Error as error:
                self.flush_failure = f"the commit log cannot be flushed: {error}"
                logger.warning("Answers go on, but %s. Check %s.", self.flush_failure, self._folder)
        if self.flush_failure:
            raise Problem(Code.STORAGE_FAILED, self.flush_failure)

    def probe(self) -> None:
        """Tries a write, and clears `failure` if it works. Raises Problem if not."""
        if self._needs_check:
            self._reopen()
        with self._noting_failure():
            with self._environment.begin(self._meta, write=True) as handle:
                handle.put(b"probe", bytes(PROBE_BYTES))
            with self._environment.begin(self._meta, write=True) as handle:
                handle.delete(b"probe")
        self.failure = None
        logger.info("The commit log can be written again.")

    def _reopen(self) -> None:
        self._environment.close()
        self._needs_check = True
        try:
            self._open_or_replace()
        except (OSError, lmdb.Error, Damaged) as error:
            raise self._failed(error) from None
        self._needs_check = False

    def rewrite(self, left_out: Container[str] = ()) -> None:
        """Replaces the file with a new one that has all logs but those `left_out`. Raises Problem.

        Deleted records stay in LMDB's free pages, so only this removes their bytes.
        """
        # After a failed flush the system may have dropped pages, and reading those could kill us.
        if self._needs_check or self.flush_failure:
            self._reopen()
        copy = self._folder / COPY_FILE
        try:
            self._write_copy(copy, left_out)
            self._swap_for(copy)
        except (OSError, lmdb.Error, Damaged) as error:
            with contextlib.suppress(OSError):
                copy.unlink()
            if self._needs_check:
                raise self._failed(error) from None
            message = f"the commit log cannot be rewritten: {error}"
            raise Problem(Code.STORAGE_FAILED, message) from None
        self.flush_failure = None

    def _write_copy(self, path: Path, left_out: Container[str]) -> None:
        with self._map(path, is_copy=True) as copy:
            meta, tails, records = map(copy.open_db, DATABASES)
            with self._environment.begin() as reading, copy.begin(write=True) as writing:
                writing.put(b"format", FORMAT, db=meta)
                source = FileTransaction(reading, self._tails, self._records)
                target = FileTransaction(writing, tails, records)
                for log, time_stamp in source.time_stamps().items():
                    if log not in left_out:
                        source.copy_to(target, log, time_stamp)

    def _swap_for(self, copy: Path) -> None:
        self._environment.close()
        self._needs_check = True
        # It counts the old file's transactions, and a program that has it open would keep that.
        (self._folder / LOCK_FILE).unlink(missing_ok=True)
        copy.replace(self._folder / DATA_FILE)
        if self._flushes_each_commit:
            _flush_names(self._folder)
        self._open(checks_logs=False)
        self._needs_check = False

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        if self._needs_check:
            raise Problem(Code.STORAGE_FAILED, self.failure or "the commit log must be checked")
        try:
            yield
        except lmdb.Error as error:
            if isinstance(error, DAMAGE_ERRORS):
                self._needs_check = True
            raise self._failed(error) from None

    def _failed(self, error: Exception) -> Problem:
        failure = f"the commit log cannot be written: {error}"
        if self.failure is None:
            logger.warning("Requests fail because %s. Check %s.", failure, self._folder)
        self.failure = failure
        return Problem(Code.STORAGE_FAILED, failure)

    def close(self) -> None:
        with contextlib.suppress(Problem):
            self.flush()
        self._environment.close()


def _flush_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
