"""When the log waits for the disk, and what it does when the disk is slow or fails."""

import asyncio
import contextlib
import os
import resource
import threading
from functools import partial
from unittest.mock import Mock

import lmdb
import pytest

from sdcpd.clock import now
from sdcpd.commit_log import rules
from sdcpd.commit_log.server import lmdb_logs
from sdcpd.commit_log.server.lmdb_logs import LmdbLogs
from sdcpd.commit_log.server.routes import CommitLogServer
from sdcpd.protocol import codec
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import Record
from sdcpd.protocol.references import Reference
from sdcpd.transport.exchange import Request, to_body
from sdcpd.transport.identity import Identity, Role
from sdcpd.transport.routes import Routes

LOG = Reference.within(bytes(16), "log")
COMMIT = Record(epoch=1, round=1, emitted=(7,))


class Disk:
    """Stands in front of the real LMDB's flushes, to count them, hold them up or fail them."""

    def __init__(self, monkeypatch):
        self.num_flushes = 0
        self.is_broken = False
        self.errors = []  # for the next transactions
        self.may_flush = threading.Event()
        self.may_flush.set()
        real_open = lmdb.open

        def open_environment(*arguments, **options):
            if not options["subdir"]:  # a copy, which is never flushed under that name
                return real_open(*arguments, **options)
            self._environment = real_open(*arguments, **options)
            return self

        monkeypatch.setattr(lmdb, "open", open_environment)

    def __getattr__(self, name):
        return getattr(self._environment, name)

    def begin(self, *arguments, **options):
        if self.errors:
            raise self.errors.pop()
        return self._environment.begin(*arguments, **options)

    def sync(self, force):
        assert force  # Without it, LMDB ignores the call for a file that it does not flush itself.
        self.num_flushes += 1
        assert self.may_flush.wait(60)
        if self.is_broken:
            raise lmdb.Error("mdb_env_sync: Input/output error")
        self._environment.sync(force)


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(lmdb_logs, "PROBE_PERIOD_S", 0.001)
    monkeypatch.setattr(lmdb_logs, "FLUSH_PERIOD_S", 0)
    monkeypatch.setattr(lmdb_logs, "PATIENCE_S", 0)
    return Disk(monkeypatch)


@pytest.fixture
def logs(disk, tmp_path):
    with contextlib.closing(LmdbLogs(tmp_path)) as opened:
        yield opened
        disk.may_flush.set()


@contextlib.asynccontextmanager
async def running(logs):
    task = asyncio.create_task(logs.run())
    yield
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


async def send(logs, method, path, message):
    routes = Routes(CommitLogServer(logs).routes())
    request = Request(method, path, *to_body(message))
    return (await routes(Identity(Role.ROUTER, "https://router:1/"), request)).status


async def put(logs, index, record, log=LOG):
    """Appends through the route, and returns the status."""
    return await send(logs, "PUT", f"cache/logs/{log.key}?index={index}", codec.encode(record))


async def post_fence(logs):
    return await send(logs, "POST", f"cache/logs/{LOG.key}/fence", Record(epoch=2))


@pytest.mark.parametrize("is_appended", [False, True])
async def test_a_peers_fence_waits_for_the_disk_and_nothing_else_does(logs, disk, is_appended):
    assert await put(logs, 0, COMMIT) == 204
    assert disk.num_flushes == 0
    disk.may_flush.clear()
    fence = asyncio.create_task(put(logs, 1, Record(epoch=2)) if is_appended else post_fence(logs))
    await until(lambda: disk.num_flushes)
    assert await put(logs, 0, COMMIT, Reference.within(bytes(16), "other")) == 204
    assert await put(logs, 2, COMMIT) == 409
    await CommitLogServer(logs).fence(LOG, 3)
    assert await logs.transact(lambda _: threading.get_ident()) != threading.get_ident()
    assert not fence.done()
    disk.may_flush.set()
    await fence


async def test_records_are_flushed_behind_the_stream_and_an_idle_log_is_left_alone(logs, disk):
    async with running(logs):
        await until(lambda: disk.num_flushes == 1)
        await put(logs, 0, COMMIT)
        await until(lambda: disk.num_flushes == 2)
        await logs.collect(live=())
        await logs.flush()
        assert disk.num_flushes == 2


async def test_with_the_setting_lmdb_flushes_each_commit_and_never_on_the_loop(disk, tmp_path):
    with contextlib.closing(LmdbLogs(tmp_path, flushes_each_commit=True)) as logs:
        assert disk.flags()["sync"] and disk.flags()["metasync"]
        assert await logs.transact(lambda _: threading.get_ident()) != threading.get_ident()


async def test_a_slow_transaction_moves_the_next_off_the_loop_for_a_while(logs, monkeypatch):
    seconds = 0

    def is_on_loop(taking_s, _):
        nonlocal seconds
        seconds += taking_s
        return threading.current_thread() is threading.main_thread()

    monkeypatch.setattr(lmdb_logs, "now", lambda: seconds)
    durations = [0, 1, 0, lmdb_logs.OFF_LOOP_S, 0]
    places = [await logs.transact(partial(is_on_loop, each)) for each in durations]
    assert places == [True, True, False, False, True]


async def test_appends_go_on_in_order_while_old_logs_are_deleted(logs):
    for number in range(30):
        for epoch in range(1, 100):
            await logs.transact(partial(rules.fence, log=f"old{number}", epoch=epoch))
    collection = asyncio.create_task(logs.collect(live=(), retention_s=0))
    await asyncio.sleep(0)
    num_appends = 0
    while not collection.done():
        assert await put(logs, num_appends, COMMIT) == 204
        num_appends += 1
        await asyncio.sleep(0)
    assert num_appends >= 3
    assert await logs.transact(lambda transaction: list(transaction.time_stamps())) == [LOG.key]
    assert len(await CommitLogServer(logs).read(LOG)) == num_appends


async def test_a_full_disk_is_reported_until_it_has_room_again(logs, caplog, monkeypatch):
    probe = Mock(wraps=logs._file.probe)
    monkeypatch.setattr(logs._file, "probe", probe)
    await put(logs, 0, COMMIT)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with running(logs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
        try:
            status = await put(logs, 1, COMMIT)
            await until(lambda: probe.call_count > 3)
            failure = logs.failure
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status == Code.STORAGE_FAILED.status
        assert "cannot be written" in failure
        await until(lambda: logs.failure is None)
    assert await put(logs, 1, COMMIT) == 204
    assert caplog.text.count("WARNING") == 1


async def test_a_failed_flush_loses_no_record_and_the_file_is_written_again(logs, disk, tmp_path):
    await put(logs, 0, COMMIT)
    disk.is_broken = True
    assert await post_fence(logs) == Code.STORAGE_FAILED.status
    disk.is_broken = False
    assert await put(logs, 2, Record(epoch=2, round=2)) == 204 and logs.failure is None
    with pytest.raises(Problem, match="Input/output error"):
        await logs.flush()  # It would not write the pages that the failed one left.
    with (tmp_path / "data.mdb").open("rb") as old_file:
        async with running(logs):
            await until(lambda: disk.num_flushes == 2)
        assert os.fstat(old_file.fileno()).st_nlink == 0
    assert await post_fence(logs) == 204
    assert len(await CommitLogServer(logs).read(LOG)) == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.mdb", "lock.mdb"]


@pytest.mark.parametrize("kind", [lmdb.Error, lmdb.DiskError, lmdb.PanicError, lmdb.CorruptedError])
async def test_an_append_outlasts_a_passing_error(logs, disk, monkeypatch, kind):
    monkeypatch.setattr(lmdb_logs, "PATIENCE_S", 60)
    monkeypatch.setattr(lmdb_logs, "RETRY_S", 0.001)
    await put(logs, 0, COMMIT)
    disk.errors.append(kind("Input/output error"))
    async with running(logs):
        assert await put(logs, 1, COMMIT) == 204
    assert len(await CommitLogServer(logs).read(LOG)) == 2


async def test_clearing_leaves_only_live_logs_and_appends_go_on_meanwhile(logs, disk, tmp_path):
    def logs_named(*names):
        return [Reference.within(bytes(16), name) for name in names]

    for log in logs_named("expired", "finished"):
        await put(logs, 0, Record(epoch=1, emitted=(*b"secret",) * 999), log)
    await logs.collect(live={log.key}, retention_s=0)
    secret = codec.encode([*b"secret"])[1:]
    assert secret in (tmp_path / "data.mdb").read_bytes()
    await put(logs, 0, COMMIT)
    disk.may_flush.clear()
    flushing = asyncio.create_task(logs.flush())
    clearing = asyncio.create_task(logs.clear(lambda: {LOG.key}))
    await until(lambda: logs._num_jobs_on_flusher == 2)
    (late,) = logs_named("late")
    assert await put(logs, 0, COMMIT, late) == 204
    disk.may_flush.set()
    length = 1
    while not clearing.done():
        assert await put(logs, length, COMMIT) == 204
        length += 1
        await asyncio.sleep(0)
    await asyncio.gather(flushing, clearing)
    assert [len(await CommitLogServer(logs).read(log)) for log in (LOG, late)] == [length, 1]
    assert not any(secret in path.read_bytes() for path in tmp_path.iterdir())


async def test_an_error_long_after_another_gets_all_the_patience(logs, disk, monkeypatch):
    monkeypatch.setattr(lmdb_logs, "PATIENCE_S", 60)
    monkeypatch.setattr(lmdb_logs, "RETRY_S", 0.001)
    for index in range(2):
        disk.errors.append(lmdb.Error("Input/output error"))
        assert await put(logs, index, COMMIT) == 204
        async with running(logs):
            await until(lambda: logs.failure is None and not logs._num_jobs_on_flusher)
            await asyncio.sleep(0.01)
        monkeypatch.setattr(lmdb_logs, "now", lambda: now() + 3600)
