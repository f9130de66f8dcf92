"""Commit logs in LMDB, written by the `serve` process without making tokens wait for the disk."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Container, Set
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sdcpd.clock import now
from sdcpd.commit_log import rules
from sdcpd.commit_log.rules import Transaction
from sdcpd.commit_log.server.file_format import FileTransaction
from sdcpd.commit_log.server.log_file import LogFile
from sdcpd.protocol.messages import Action
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import Ending
from sdcpd.tasks import uninterrupted

MAP_BYTES = 4 << 30
RETENTION_S = 600
# On some file systems a write waits for a page that is being flushed, so flushes are kept rare.
FLUSH_PERIOD_S = 5.0
PROBE_PERIOD_S = 0.5
# A write that fails is tried again for this long, so that a passing error ends no answer.
PATIENCE_S = 2.0
RETRY_S = 0.1
# Appends wait while the file is rewritten, so a disk whose flushes keep failing gets no more.
REWRITE_PERIOD_S = 60.0
# After a transaction as slow as this, the next ones stay off the event loop for a while.
SLOW_TRANSACTION_S = 0.02
OFF_LOOP_S = 30.0
# Appends wait while logs are deleted, so a transaction takes no further log after this many.
RECORDS_DELETED_AT_ONCE = 500

T = TypeVar("T")
Work = Callable[[FileTransaction], Any]

logger = logging.getLogger(__name__)


class LmdbLogs:
    """Implements LogStorage, by deciding on which thread each use of the LogFile runs.

    A transaction normally only copies a few pages to the operating system. That is quicker than
    waking a thread, so it runs on the event loop. It goes to the writer thread if it may be slow:
    when it flushes or runs beside a flush, when it visits every log, or when a recent one was slow.
    While that thread has work, all work goes to it, so transactions run one at a time and in the
    order of their arrival.

    Flushes have a thread of their own and take no lock, so no transaction queues behind one.
    """

    def __init__(
        self, folder: Path, map_bytes: int = MAP_BYTES, flushes_each_commit: bool = False
    ) -> None:
        self._file = LogFile(folder, map_bytes, flushes_each_commit)
        self._flushes_each_commit = flushes_each_commit
        self._writer = ThreadPoolExecutor(1, "commit-log")
        self._flusher = ThreadPoolExecutor(1, "commit-log-flush")
        self._queued: list[tuple[Work, asyncio.Future[Any]]] = []
        self._queue_writer: asyncio.Task[None] | None = None
        self._num_jobs_on_flusher = 0
        self._off_loop_until = 0.0
        self._failing_since: float | None = None

    @property
    def failure(self) -> str | None:
        """The reason why the log cannot be written, if any. `run` clears it once it can be."""
        return self._file.failure

    async def run(self) -> None:
        """Flushes behind the streams, and after a failure keeps trying the disk."""
        flush_at = now() + FLUSH_PERIOD_S
        rewrite_at = now()
        while True:
            await asyncio.sleep(PROBE_PERIOD_S)
            with contextlib.suppress(Problem):  # It has been logged.
                if self.failure:
                    await self._use_exclusively(self._file.probe)
                    self._failing_since = None
                elif self._file.flush_failure and now() >= rewrite_at:
                    rewrite_at = now() + REWRITE_PERIOD_S
                    await self._use_exclusively(self._file.rewrite)
                elif now() >= flush_at:
                    await self.flush()
                    flush_at = now() + FLUSH_PERIOD_S

    async def transact(self, work: Callable[[Transaction], T]) -> T:
        while True:
            try:
                result = await self._transact_once(work)
            except Problem as problem:
                if problem.code != Code.STORAGE_FAILED:
                    raise
                self._failing_since = self._failing_since or now()
                if now() - self._failing_since >= PATIENCE_S:
                    raise
                await asyncio.sleep(RETRY_S)
            else:
                if self.failure is None:
                    self._failing_since = None
                return result

    async def _transact_once(self, work: Callable[[Transaction], T]) -> T:
        is_disk_busy = self._queue_writer is not None or self._num_jobs_on_flusher
        if self._flushes_each_commit or is_disk_busy or now() < self._off_loop_until:
            return await self._transact_off_loop(work)
        started = now()
        try:
            with self._file.transaction() as transaction:
                return work(transaction)
        finally:
            if now() - started >= SLOW_TRANSACTION_S:
                self._off_loop_until = now() + OFF_LOOP_S

    async def flush(self) -> None:
        await self._on_flusher(self._file.flush)

    async def _on_flusher(self, job: Callable[[], None]) -> None:
        self._num_jobs_on_flusher += 1
        try:
            await asyncio.get_running_loop().run_in_executor(self._flusher, job)
        finally:
            self._num_jobs_on_flusher -= 1

    async def _transact_off_loop(self, work: Callable[[FileTransaction], T]) -> T:
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queued.append((work, done))
        if self._queue_writer is None:
            self._queue_writer = asyncio.create_task(self._write_queue())
        return await done

    async def _write_queue(self) -> None:
        """Runs the queued work. What arrives meanwhile shares the next transaction and flush."""
        loop = asyncio.get_running_loop()
        try:
            while self._queued:
                group = self._queued
                self._queued = []
                works = [work for work, _ in group]
                try:
                    results = await loop.run_in_executor(self._writer, self._run_together, works)
                except Exception as error:
                    results = [error] * len(group)
                for (_, done), result in zip(group, results, strict=True):
                    if done.cancelled():
                        continue
                    if isinstance(result, Exception):
                        done.set_exception(result)
                    else:
                        done.set_result(result)
        finally:
            self._queue_writer = None

    def _run_together(self, works: list[Work]) -> list[Any]:
        results = []
        with self._file.transaction() as transaction:
            for work in works:
                try:
                    results.append(work(transaction))
                except Problem as refusal:  # The rules refuse before they write anything.
                    results.append(refusal)
        return results

    async def _use_exclusively(self, work: Callable[[], None]) -> None:
        """Runs `work` while no transaction or flush does. Transactions go on until a flush ends."""
        await uninterrupted(self._on_flusher(lambda: self._writer.submit(work).result()))

    async def close_abandoned(self, kept: Container[str] = ()) -> None:
        """Ends the sessions that an earlier run left open, but for those `kept` to be resumed."""
        await self._transact_off_loop(partial(_close_open_logs, kept))

    async def collect(self, live: Container[str], retention_s: float = RETENTION_S) -> None:
        """Deletes the logs that are not `live` and have had no append for `retention_s`."""
        time_stamps = await self._transact_off_loop(FileTransaction.time_stamps)
        # A clock that was set back must not keep a log for as long as it went back.
        expired = [
            log
            for log, time_stamp in time_stamps.items()
            if abs(time.time() - time_stamp) >= retention_s and log not in live
        ]
        while expired:
            await self._transact_off_loop(partial(_delete_some, expired))

    async def clear(self, live_logs: Callable[[], Set[str]]) -> None:
        """Leaves no byte of any log in the file, but for the live ones. Raises Problem."""
        listed = await self._transact_off_loop(FileTransaction.time_stamps)
        # The live ones are asked for last, so that a session which begins meanwhile keeps its log.
        finished = listed.keys() - live_logs()
        await self._use_exclusively(partial(self._file.rewrite, finished))

    async def forget_finished(self, kept: Container[str] = ()) -> None:
        """Does what `clear` does for the logs that have an ending and are not `kept`.

        It is the last use at a stop.
        """
        try:
            finished = await self._transact_off_loop(partial(_finished_logs, kept))
            await self._use_exclusively(partial(self._file.rewrite, finished))
        except Problem as problem:
            logger.warning("Finished requests stay on the disk, because %s.", problem)

    def close(self) -> None:
        self._flusher.shutdown()
        self._writer.shutdown()
        self._file.close()


def _finished_logs(kept: Container[str], transaction: FileTransaction) -> set[str]:
    return {log for log in transaction.time_stamps() if log not in kept and transaction.ending(log)}


def _close_open_logs(kept: Container[str], transaction: FileTransaction) -> None:
    ending = Ending(finish=Action.FAIL, reason="the daemon stopped")
    for log, time_stamp in transaction.time_stamps().items():
        if log not in kept and transaction.ending(log) is None:
            rules.end(transaction, log, transaction.tail(log).epoch + 1, ending)
            # The request ended with the earlier run, so its retention does not begin again.
            transaction.put_tail(log, transaction.tail(log), time_stamp)


def _delete_some(logs: list[str], transaction: FileTransaction) -> None:
    """Deletes one transaction's worth of the logs, and takes those off the list."""
    num_records = 0
    while logs and num_records < RECORDS_DELETED_AT_ONCE:
        num_records += transaction.delete(logs.pop())
