"""When the log waits for the disk, and what it does when the disk is slow or fails."""

import asyncio
import contextlib
import resource
import threading
from functools import partial
from unittest.mock import Mock

import lmdb
import pytest

from sdcpd.commit_log import rules
from sdcpd.commit_log.server import lmdb_logs
from sdcpd.commit_log.server.lmdb_logs import LmdbLogs
from sdcpd.commit_log.server.routes import CommitLogServer
from sdcpd.protocol import codec
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.records import Record
from sdcpd.protocol.references import Reference
from sdcpd.transport.exchange import OCTETS, Request
from sdcpd.transport.identity import Identity, Role
from sdcpd.transport.routes import Routes

LOG = Reference.within(bytes(16), "log")
COMMIT = Record(epoch=1, round=1, emitted=(7,))


class Disk:
    """Stands in front of the real LMDB's flushes, to count them, hold them up or fail them."""

    def __init__(self, monkeypatch):
        self.num_flushes = 0
        self.is_broken = False
        self.may_flush = threading.Event()
        self.may_flush.set()
        real_open = lmdb.open

        def open_environment(*arguments, **options):
            self._environment = real_open(*arguments, **options)
            return self

        monkeypatch.setattr(lmdb, "open", open_environment)

    def __getattr__(self, name):
        return getattr(self._environment, name)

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


async def put(logs, index, record, log=LOG):
    """Appends through the route, and returns the status."""
    request = Request("PUT", f"cache/logs/{log.key}?index={index}", codec.encode(record), OCTETS)
    routes = Routes(CommitLogServer(logs).routes())
    return (await routes(Identity(Role.ROUTER, "https://router:1/"), request)).status


@pytest.mark.parametrize("is_appended", [False, True])
async def test_a_fence_waits_for_the_disk_and_other_sessions_do_not(logs, disk, is_appended):
    assert await put(logs, 0, COMMIT) == 204
    assert disk.num_flushes == 0
    disk.may_flush.clear()
    fence = asyncio.create_task(
        put(logs, 1, Record(epoch=2)) if is_appended else CommitLogServer(logs).fence(LOG, 2)
    )
    await until(lambda: disk.num_flushes)
    assert await put(logs, 0, COMMIT, Reference.within(bytes(16), "other")) == 204
    assert await put(logs, 2, COMMIT) == 409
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


async def test_a_failed_flush_stops_commits_until_the_file_is_replaced(logs, disk, tmp_path):
    await put(logs, 0, COMMIT)
    disk.is_broken = True
    with pytest.raises(Problem, match="Input/output error"):
        await CommitLogServer(logs).fence(LOG, 2)
    disk.is_broken = False
    with pytest.raises(Problem, match="Input/output error"):
        await logs.transact(partial(rules.fence, log="other", epoch=1))
    async with running(logs):
        await until(lambda: logs.failure is None)
    assert await CommitLogServer(logs).read(LOG) == []
    assert await put(logs, 0, COMMIT) == 204
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.mdb", "lock.mdb"]
