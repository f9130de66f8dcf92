"""The state folder that a real daemon leaves: what it holds, and starting from it when damaged."""

import contextlib
import math
import os
import random
import shutil
import ssl
import time
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import cbor2
import lmdb
import pytest

from sdcpd.commit_log import rules
from sdcpd.commit_log.server.lmdb_logs import RETENTION_S, LmdbLogs
from sdcpd.config.settings import Config
from sdcpd.errors import UserError
from sdcpd.lmdb_damage import find_damage
from sdcpd.prefix_cache.blocks import MAX_BLOCK_TOKENS, Block, checksum, root_name
from sdcpd.serve.resources import DaemonResources
from sdcpd.serve.state import DaemonAddress
from sdcpd.transport.certificates import Credentials
from sdcpd.transport.identity import Role
from tests.support.commit_logs import NextLog, num_committed
from tests.support.daemon import Daemon, wait_for

PROMPT = "The state folder holds this. " * 12
PAGE = 4096


@pytest.fixture(scope="module")
def killed(tmp_path_factory, capitals_model):
    """A daemon that answered one request, lost one client, and was killed in a third request."""
    daemon = Daemon(tmp_path_factory.mktemp("killed"), capitals_model)
    # Their KV is not saved, so that the kill cannot fall between a block's file and its entry.
    endless = {"stream": True, "extra": {"speculative": False, "cache_prompt": False}}
    with daemon:
        completion = daemon.chat(PROMPT, max_tokens=20)
        answer = completion.choices[0].message.content
        num_blocks = math.ceil((completion.usage.total_tokens - 1) / MAX_BLOCK_TOKENS)
        left = NextLog(daemon)
        with daemon.chat("Leave", **endless) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        wait_for(lambda: any("x_end" in record for record in left.records()))
        wait_for(lambda: daemon.status()["cache"]["disk"]["blocks"] >= num_blocks)
        interrupted = NextLog(daemon)
        received = ""
        with daemon.chat("Go on", **endless) as stream, contextlib.suppress(Exception):
            for chunk in stream:
                received += chunk.choices[0].delta.content or ""
                if len(received) >= 30:
                    daemon.process.kill()
    return SimpleNamespace(
        state=daemon.state, answer=answer, received=received, records=interrupted.records()
    )


@pytest.fixture
def state(killed, tmp_path):
    return shutil.copytree(killed.state, tmp_path / "state")


@contextlib.asynccontextmanager
async def started(state):
    """Does all that `serve` does with the state folder before it loads a model."""
    async with contextlib.AsyncExitStack() as exit_stack:
        # The tests look at what a start leaves, so the end is as in a crash.
        exit_stack.enter_context(patch.object(LmdbLogs, "forget_finished"))
        config = Config(state_dir=str(state), cache_memory=1 << 20, cache_disk=1 << 30)
        resources = DaemonResources(config, exit_stack)
        await resources.close_abandoned_logs()
        yield resources


def stored(state, database):
    with lmdb.open(str(state / "commit-logs"), max_dbs=3, readonly=True) as environment:
        opened = environment.open_db(database, create=False)
        with environment.begin(opened) as transaction:
            return dict(transaction.cursor())


def time_stamps(state):
    return {log: int.from_bytes(tail[8:]) for log, tail in stored(state, b"tails").items()}


def test_every_token_that_was_sent_outlives_the_serve_process(killed):
    assert num_committed(killed.records) >= len(killed.received) >= 30
    assert "x_end" not in killed.records[-1]


async def test_no_start_gives_a_log_more_time(state, monkeypatch):
    before, records = time_stamps(state), stored(state, b"records")
    assert len(before) == 3
    for seconds in (100, 200):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: max(before.values()) + seconds)
        async with started(state):
            pass
        assert time_stamps(state) == before
    after = stored(state, b"records")
    assert records.items() <= after.items()
    endings = [key[:-5] for key, record in after.items() if "x_end" in cbor2.loads(record)]
    assert endings == list(before)

    monkeypatch.setattr(time, "time", lambda: max(before.values()) + RETENTION_S)
    async with started(state):
        pass
    assert stored(state, b"tails") == stored(state, b"records") == {}


async def test_a_new_workers_certificate_waits_for_no_flush(state):
    async with started(state) as resources, contextlib.AsyncExitStack() as exit_stack:
        with patch.object(os, "fsync") as flush:
            _, uri, folder = resources.new_instance(Role.VERIFIER, "new", exit_stack)
        assert not flush.called and Credentials(folder).identity.uri == uri


def damaged_versions(data, randomness):
    """Yields the file cut, zeroed and scribbled on, as a whole and in parts."""
    size = len(data)

    def overwritten(start, new):
        return (data[:start] + new + data[start + len(new) :])[:size]

    for length in sorted({0, 1, 2 * PAGE, size // 2, size - 1}):
        if 0 <= length < size:
            yield f"cut to {length}", data[:length]
    yield "zeroed", bytes(size)
    yield "scribbled", randomness.randbytes(size) or b"scribbled"
    yield "half zeroed", overwritten(size // 2, bytes(size))
    for start in randomness.sample(range(size), min(size, 6)):
        # A letter keeps a PEM file parseable, which makes its damage hardest to notice.
        yield f"a letter at {start}", overwritten(start, b"A")


def damaged_pages(data, randomness):
    for start in range(0, len(data), PAGE):
        yield f"page at {start} zeroed", data[:start] + bytes(PAGE) + data[start + PAGE :]
        # LMDB keeps a page's pointers at its start, and its keys and values at its end.
        for place in (randomness.randrange(150), PAGE - 4 - randomness.randrange(400)):
            scribbled = bytearray(data)
            scribbled[start + place : start + place + 4] = randomness.randbytes(4)
            yield f"scribbled at {start + place}", bytes(scribbled)


def shake_hands(credentials):
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = credentials.client_context.wrap_bio(to_client, to_server, server_hostname="127.0.0.1")
    server = credentials.server_context.wrap_bio(to_server, to_client, server_side=True)
    for side in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()
    server.do_handshake()


async def use_everything(resources):
    """Writes, and then deletes all there is, which reaches every page that is in use."""
    shake_hands(resources.credentials)
    await resources.logs.transact(partial(rules.fence, log="new", epoch=1))
    await resources.logs.collect(live=(), retention_s=0)
    index = resources.prefix_cache.index
    root = root_name("verifier", bytes(32), "scope")
    block = Block(parent=root, tokens=(1,), size=2, checksum=checksum("", b"kv"))
    num_blocks = index.stats()["disk"]["blocks"]
    await resources.prefix_cache.catch_up()
    index.add(block, b"kv", root, "verifier", "scope")
    await resources.prefix_cache.catch_up()
    assert index.stats()["disk"]["blocks"] == num_blocks + 1
    for path in (resources.config.state_path / "cache/blocks").iterdir():
        index.discard(path.name)
    assert index.stats()["disk"]["bytes"] == 0


# Their damage needs no warning, because they hold nothing or are written afresh at each start.
REWRITTEN = ("instances/*/*", "running.json", "serve.lock", "lock", "lock.mdb")


async def test_no_damage_to_any_file_stops_a_start_silently(state, caplog, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It would be most of this test's time.
    first_time_stamp = min(time_stamps(state).values())
    monkeypatch.setattr(time, "time", lambda: first_time_stamp)  # No log expires meanwhile.
    files = {path: path.read_bytes() for path in sorted(state.rglob("*")) if path.is_file()}
    assert {"data.mdb", "format", "ca.pem", "scope-secret.v1"} <= {path.name for path in files}
    async with started(state) as resources:
        num_blocks = resources.prefix_cache.index.stats()["disk"]["blocks"]
    assert not caplog.records
    num_tails = len(stored(state, b"tails"))
    for path, data in files.items():
        randomness = random.Random(path.name)
        is_rewritten = any(path.match(pattern) for pattern in REWRITTEN)
        versions = list(damaged_versions(data, randomness))
        if is_rewritten or path.parent.name == "blocks":
            versions = [each for each in versions if each[0] in ("cut to 1", "zeroed", "scribbled")]
        if path.name == "data.mdb":
            versions += damaged_pages(data, randomness)
        for how, damaged in versions:
            case = f"{path.relative_to(state)}: {how}"
            for each, content in (files | {path: damaged}).items():
                each.unlink(missing_ok=True)  # ext4 flushes a file that is truncated and rewritten.
                each.write_bytes(content)
            caplog.clear()
            DaemonAddress.read(state)
            try:
                async with started(state) as resources:
                    logs = await resources.logs.transact(lambda opened: opened.time_stamps())
                    blocks = resources.prefix_cache.index.stats()["disk"]["blocks"]
                    await use_everything(resources)
            except UserError as refusal:
                # A scribble may turn the format into a later one, which is never touched.
                advice = "Delete that folder" if "authority" in case else "newer sdcpd. Upgrade"
                assert advice in str(refusal), case
                assert path.read_bytes() == damaged, case
                continue
            assert sorted(os.listdir(state / "commit-logs")) == ["data.mdb", "lock.mdb"], case
            if not is_rewritten and how in ("cut to 0", "cut to 1", "zeroed"):
                # A block of the right length is not read until it is used, which is tested below.
                is_found_now = (how, path.parent.name) != ("zeroed", "blocks")
                assert bool(caplog.records) == is_found_now, case
            if how.startswith(("cut", "page")) and (len(logs), blocks) != (num_tails, num_blocks):
                assert "damaged" in caplog.text, case
            assert find_damage(state / "commit-logs") is None, case
            assert find_damage(state / "cache/index") is None, case


def test_a_whole_daemon_starts_from_cut_databases(killed, state, tmp_path, capitals_model):
    os.truncate(state / "cache/index/data.mdb", 2 * PAGE)
    os.truncate(state / "commit-logs/data.mdb", 3 * PAGE)
    (state / "scope-secret.v1").write_bytes(bytes(32))
    with Daemon(tmp_path, capitals_model, flush_each_round=True) as daemon:
        assert daemon.say(PROMPT, max_tokens=20) == killed.answer
    assert daemon.log.read_text().count("damaged (") == 2


def test_a_whole_daemon_starts_from_scribbled_blocks(killed, state, tmp_path, capitals_model):
    for path in (state / "cache/blocks").iterdir():
        path.write_bytes(random.Random(0).randbytes(path.stat().st_size))
    with Daemon(tmp_path, capitals_model) as daemon:
        assert daemon.say(PROMPT, max_tokens=20) == killed.answer
