import asyncio
import errno
import lzma
import resource
from functools import partial
from pathlib import Path

import cbor2
import lmdb
import lmdb.verify
import pytest

from sdcpd.commit_log import rules
from sdcpd.commit_log.server import lmdb_logs
from sdcpd.commit_log.server.lmdb_logs import LmdbLogs
from sdcpd.errors import UserError
from sdcpd.protocol.problems import Code, Problem


def append(logs, log, index, **record):
    data = cbor2.dumps({"epoch": 1} | record)
    return logs.transact(partial(rules.append, log=log, index=index, epoch=1, record=data))


async def read(logs, log):
    stored = await logs.transact(partial(rules.read, log=log, start=0, max_bytes=1 << 30))
    return [cbor2.loads(record) for record in stored]


@pytest.mark.parametrize("flushes_each_commit", [False, True])
async def test_rival_appends_have_one_winner(tmp_path, flushes_each_commit):
    logs = LmdbLogs(tmp_path, flushes_each_commit=flushes_each_commit)
    outcomes = await asyncio.gather(
        *(append(logs, f"log{n % 2}", 0, round=n) for n in range(6)), return_exceptions=True
    )
    assert outcomes[:2] == [None, None]
    assert [outcome.code for outcome in outcomes[2:]] == [Code.CONFLICT] * 4
    assert await read(logs, "log1") == [{"epoch": 1, "round": 1}]
    logs.close()


async def test_the_next_start_keeps_every_record_and_closes_what_was_open(tmp_path):
    logs = LmdbLogs(tmp_path)
    await append(logs, "open", 0, round=1)
    await append(logs, "ended", 0, x_end={"finish": 4, "reason": "stop"})
    logs.close()

    logs = LmdbLogs(tmp_path)
    await logs.close_abandoned()
    first, fence, ending = await read(logs, "open")
    assert (first["round"], fence, ending["x_end"]["finish"]) == (1, {"epoch": 2}, 5)
    assert len(await read(logs, "ended")) == 1
    await logs.collect(live=())
    assert await read(logs, "ended")
    await logs.collect(live={"open"}, retention_s=0)
    assert await read(logs, "open") and not await read(logs, "ended")
    logs.close()


async def test_a_stop_keeps_only_unfinished_logs_and_a_failed_rewrite_keeps_all(tmp_path, caplog):
    logs = LmdbLogs(tmp_path)
    await append(logs, "open", 0, round=1, padding=bytes(1 << 16))
    await append(logs, "ended", 0, prompt="a secret", x_end={"finish": 4, "reason": "stop"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        await logs.forget_finished()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "stay on the disk" in caplog.text and await read(logs, "ended")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.mdb", "lock.mdb"]
    await logs.forget_finished()
    logs.close()
    assert not any(b"a secret" in path.read_bytes() for path in tmp_path.iterdir())

    (tmp_path / "copy.mdb").write_bytes(b"what a kill in mid-rewrite leaves")
    logs = LmdbLogs(tmp_path)
    assert [record["round"] for record in await read(logs, "open")] == [1]
    assert not (tmp_path / "copy.mdb").exists()
    logs.close()


async def test_kept_logs_are_neither_closed_at_a_start_nor_forgotten_at_a_stop(tmp_path):
    logs = LmdbLogs(tmp_path)
    for log in ("open", "kept open"):
        await append(logs, log, 0, round=1)
    await append(logs, "kept ended", 0, x_end={"finish": 4, "reason": "stop"})
    kept = {"kept open", "kept ended"}
    await logs.close_abandoned(kept)
    await logs.forget_finished(kept)
    assert [len(await read(logs, log)) for log in ("open", "kept open", "kept ended")] == [0, 1, 1]
    logs.close()


async def test_format_1_as_documented_opens(tmp_path):
    record = cbor2.dumps({"epoch": 1, "round": 1})
    with lmdb.open(str(tmp_path), max_dbs=3, lib_version=0) as environment:
        for name, key, value in [
            (b"meta", b"format", b"1"),
            (b"tails", b"log", bytes.fromhex("00000001 00000001 0000000000000000")),
            (b"records", b"log\0\0\0\0\0", record),
        ]:
            with environment.begin(environment.open_db(name), write=True) as transaction:
                transaction.put(key, value)
    logs = LmdbLogs(tmp_path)
    await append(logs, "log", 1, round=2)
    assert [record["round"] for record in await read(logs, "log")] == [1, 2]
    logs.close()


async def test_logs_that_release_0_1_0_wrote_open_whole(tmp_path, caplog):
    """That daemon finished two requests, lost a client, and was killed in a fourth request."""
    written = Path(__file__).with_name("format-1.mdb.xz").read_bytes()
    (tmp_path / "data.mdb").write_bytes(lzma.decompress(written))
    logs = LmdbLogs(tmp_path)
    time_stamps = await logs.transact(lambda transaction: transaction.time_stamps())
    await logs.close_abandoned()
    found = {}
    for log in time_stamps:
        records = await read(logs, log)
        # That model's tokens are bytes, numbered from 4.
        text = bytes(token - 4 for record in records for token in record.get("emitted", ()))
        (reason,) = [record["x_end"]["reason"] for record in records if "x_end" in record]
        found[text] = (len(records), reason)
    assert found == {
        b"NEUGUNEZIXMR": (13, "length"),
        b"LIXJRCMRCSIM": (12, "length"),
        b"DWJ": (6, "cancelled"),
        b"XFLFNFNFMI": (11 + 2, "the daemon stopped"),
    }
    assert await logs.transact(lambda transaction: transaction.time_stamps()) == time_stamps
    assert not caplog.records
    logs.close()


@pytest.mark.parametrize("lib_version", [0, 1])
def test_a_later_format_is_refused_and_left_as_it_is(tmp_path, lib_version):
    with (
        lmdb.open(str(tmp_path), max_dbs=3, lib_version=lib_version) as environment,
        environment.begin(environment.open_db(b"meta"), write=True) as transaction,
    ):
        transaction.put(b"format", b"2")
    before = (tmp_path / "data.mdb").read_bytes()
    with pytest.raises(UserError, match="newer sdcpd"):
        LmdbLogs(tmp_path)
    assert (tmp_path / "data.mdb").read_bytes() == before


async def test_a_damaged_file_is_deleted_with_its_prompts(tmp_path, caplog):
    logs = LmdbLogs(tmp_path)
    await append(logs, "log", 0, prompt="a secret")
    logs.close()
    path = tmp_path / "data.mdb"
    damaged = bytes(100) + path.read_bytes()[100:]
    assert b"a secret" in damaged
    path.write_bytes(damaged)

    logs = LmdbLogs(tmp_path)
    assert await read(logs, "log") == []
    logs.close()
    assert not any(b"a secret" in each.read_bytes() for each in tmp_path.iterdir())
    (warning,) = caplog.messages
    assert f"{path} has been deleted" in warning


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (lmdb.verify, "verify", PermissionError(errno.EACCES, "Permission denied")),
        (lmdb.verify, "verify", OSError(errno.EIO, "Input/output error")),
        (lmdb.verify, "verify", MemoryError()),
        (lmdb, "open", lmdb.ReadonlyError("Permission denied")),
        (lmdb, "open", lmdb.MemoryError("Cannot allocate memory")),
        (lmdb, "open", lmdb.DiskError("No space left on device")),
    ],
)
async def test_a_file_that_cannot_be_opened_now_is_kept(tmp_path, monkeypatch, owner, name, error):
    def fail(*_, **__):
        raise error

    logs = LmdbLogs(tmp_path)
    await append(logs, "log", 0, round=1)
    logs.close()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        with pytest.raises(UserError):
            LmdbLogs(tmp_path)
    logs = LmdbLogs(tmp_path)
    assert await read(logs, "log") == [{"epoch": 1, "round": 1}]
    logs.close()


async def test_a_full_map_fails_the_append_and_keeps_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(lmdb_logs, "PATIENCE_S", 0)
    logs = LmdbLogs(tmp_path, map_bytes=1 << 18)
    await append(logs, "log", 0, round=1)
    with pytest.raises(Problem) as raised:
        await append(logs, "log", 1, padding=bytes(1 << 19))
    assert raised.value.code == Code.STORAGE_FAILED
    await append(logs, "log", 1, round=2)
    assert len(await read(logs, "log")) == 2
    logs.close()
