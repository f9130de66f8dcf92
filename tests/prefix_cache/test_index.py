"""The index and its two tiers, on real files, LMDB and shared memory."""

import contextlib
import errno
import os
import random
import shutil
import stat
import sys
from types import SimpleNamespace
from unittest import mock
from unittest.mock import Mock

import lmdb
import lmdb.verify
import pytest

from sdcpd.prefix_cache.blocks import Block, block_name, checksum, root_name
from sdcpd.prefix_cache.memory_tier import PAGE_BYTES, MemoryTier
from sdcpd.prefix_cache.server import disk_files, disk_tier, index
from sdcpd.prefix_cache.server.disk_files import DiskFiles
from sdcpd.prefix_cache.server.disk_tier import DiskTier
from sdcpd.prefix_cache.server.index import LEASE_S, PrefixIndex
from sdcpd.protocol.problems import Code, Problem, to_base64url
from sdcpd.token_lists import common_length

SCOPE = to_base64url(bytes(16))
ROOT = root_name("verifier", bytes(32), SCOPE)
SIZE = 1000


def content(name):
    return name.encode().ljust(SIZE)


class Cache(PrefixIndex):
    """Budgets are in blocks, of four tokens each. The disk keeps up unless `is_stalled`."""

    is_stalled = False

    def __init__(self, folder, memory=100, disk=100, now=0):
        self.now = now
        tiers = MemoryTier(memory * PAGE_BYTES), DiskTier(folder / "cache", disk * SIZE)
        super().__init__(*tiers, retention_s=3600, clock=lambda: self.now)
        self.catch_up()

    def catch_up(self):
        while not self.is_stalled and (work := self.disk.take_work()):
            self.disk.perform(work)
            self.finish_disk_work(work)

    def read(self, entry):
        return self.read_without_disk(entry) or self.disk.files.read(entry.block)

    def lease(self, entry, holder):
        if super().lease(entry, holder):
            self.promote(entry, self.read(entry))
        return entry.block.name in self.memory

    def save(self, text):
        parent = ROOT
        for start in range(0, len(text), 4):
            tokens = tuple(text[start : start + 4].encode())
            name = block_name(parent, tokens)
            block = Block(
                parent=parent, tokens=tokens, size=SIZE, checksum=checksum(name, content(name))
            )
            try:
                self.add(block, content(name), ROOT, "verifier", SCOPE)
            finally:
                self.catch_up()
            parent = name

    def found(self, text):
        chain = self.tree.find(ROOT, text.encode())
        if chain:
            self.note_use(chain[-1].name)
            self.catch_up()
        return "".join(bytes(block.tokens).decode() for block in chain)

    def last(self, text):
        self.found(text)
        return self.entry(self.tree.find(ROOT, text.encode())[-1].name, "verifier", SCOPE)

    def count(self, name):
        return [tier[name] for tier in self.stats().values()]


@pytest.fixture
def open_cache(tmp_path):
    opened = []

    def reopen(**options):
        if opened:
            opened.pop().close()
        opened.append(Cache(tmp_path, **options))
        return opened[0]

    yield reopen
    opened.pop().close()


def test_the_longest_start_is_found_and_a_growing_conversation_is_kept_once(open_cache):
    cache = open_cache()
    for text in ("aaaabb", "aaaabbbbc", "aaaabbbbccccd", "aaaabxxx"):
        cache.save(text)
    assert cache.count("blocks") == [5, 5]
    assert cache.found("aaaabbbbccZ") == "aaaabbbbcccc"
    assert cache.found("aaaabxZ") == "aaaabxxx"
    assert cache.found("Zaaa") == ""
    assert cache.tree.find(root_name("verifier", bytes(32), "other"), b"aaaa") == []
    for role, scope in (("drafter", SCOPE), ("verifier", "other")):
        with pytest.raises(Problem):
            cache.entry(cache.last("aaaa").block.name, role, scope)


def test_cold_blocks_go_down_to_disk_and_come_back_on_use(open_cache):
    cache = open_cache(memory=2, disk=4)
    cache.save("aaaaAAAA")
    cache.save("bbbbBBBB")
    entry = cache.last("aaaa")
    assert entry.block.name not in cache.memory
    assert cache.lease(entry, "reader") and cache.lease(entry, "reader")
    assert cache.count("hits") == [1, 1]
    cache.save("cccc")
    assert [cache.found(text) for text in ("aaaaAAAA", "bbbbBBBB")] == ["aaaa", "bbbbBBBB"]


@pytest.mark.parametrize("has_memfd", [True, False])
def test_shared_memory_grows_only_as_blocks_are_written(open_cache, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    cache = open_cache(disk=0)
    assert os.fstat(cache.memory.descriptor).st_size == 0
    cache.save("aaaaAAAA")
    assert os.fstat(cache.memory.descriptor).st_size == PAGE_BYTES + SIZE
    assert cache.read(entry := cache.last("aaaaAAAA")) == content(entry.block.name)


def test_a_leased_block_stays_until_its_lease_ends(open_cache):
    cache = open_cache(memory=2, disk=0)
    cache.save("aaaaAAAA")
    cache.lease(cache.last("aaaaAAAA"), "reader")
    with pytest.raises(Problem):
        cache.save("bbbb")
    cache.age(LEASE_S)
    cache.save("bbbb")
    assert cache.found("aaaaAAAA") == "aaaa"


@pytest.mark.parametrize(("memory", "disk"), [(3, 0), (0, 6), (3, 8), (8, 3)])
def test_budgets_hold_and_every_block_found_is_whole(open_cache, tmp_path, memory, disk):
    cache, randomness = open_cache(memory=memory, disk=disk), random.Random(0)
    for step in range(400):
        text = "".join(randomness.choices(["aaaa", "bbbb", "c"], k=randomness.randint(1, 7)))
        try:
            cache.save(text)
        except Problem:
            pass
        else:
            assert cache.found(text).startswith(text)
        for block in cache.tree.find(ROOT, text.encode()):
            entry = cache.entry(block.name, "verifier", SCOPE)
            cache.lease(entry, "reader")
            assert cache.read(entry) == content(block.name)
            if randomness.random() < 0.95:
                cache.end_lease(block.name, "reader")
        cache.age(10)
        assert all(tier["bytes"] <= tier["budget_bytes"] for tier in cache.stats().values())
        assert len(list(tmp_path.glob("cache/blocks/*"))) == cache.count("blocks")[1]
        held = {*cache.memory.pages, *(path.name for path in tmp_path.glob("cache/blocks/*"))}
        if not (memory and disk):  # Otherwise a restart may lose the start of a chain.
            assert all(cache.tree.chain(name)[0].parent == ROOT for name in held)
        if step % 100 == 99:
            cache = open_cache(memory=memory, disk=disk)


def test_a_search_finds_as_much_as_comparing_with_every_conversation(open_cache):
    cache, randomness = open_cache(memory=0, disk=10_000), random.Random(0)
    saved = [""]
    for _ in range(300):
        text = "".join(randomness.choices("abc", k=randomness.randint(1, 14)))
        text = randomness.choice(saved)[: randomness.randint(0, 12)] + text
        most = max(common_length(text, each) for each in saved)
        assert common_length(text, cache.found(text)) == most
        cache.save(text)
        saved.append(text)


def count_calls(work):
    """Counts calls of Python's and of C's functions, which unlike time do not vary."""
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_searching_and_adding_to_a_full_cache_cost_the_same_however_much_it_holds(tmp_path):
    def costs(size):
        cache = Cache(tmp_path / str(size), memory=size // 2, disk=2 * size)
        for number in range(size + 5):
            cache.save(f"{number:04}")
        cache.save("long" * size)
        parent = cache.tree.find(ROOT, b"long" * size)[-1].name
        block = Block(parent=parent, tokens=(1, 2, 3, 4), size=SIZE, checksum=0)
        counts = [
            count_calls(lambda: cache.tree.find(ROOT, b"0019")),
            count_calls(lambda: cache.save("new!")),
            count_calls(lambda: cache.add(block, bytes(SIZE), ROOT, "verifier", SCOPE)),
            count_calls(cache.catch_up),
        ]
        assert cache.count("blocks") == [size // 2, 2 * size]
        cache.close()
        return counts

    for small, large in zip(costs(20), costs(400), strict=True):
        assert large < 1.5 * small


def test_the_number_of_blocks_is_limited_and_chains_lose_their_ends_first(open_cache, monkeypatch):
    monkeypatch.setattr(index, "MAX_BLOCKS", 4)
    cache = open_cache()
    cache.save("aaaabbbbcccc")
    cache.save("xxxxyyyy")
    assert (cache.found("aaaabbbbcccc"), cache.found("xxxxyyyy")) == ("aaaabbbb", "xxxxyyyy")
    with pytest.raises(Problem, match="no room"):
        cache.save("long" * 5)


def test_a_stalled_disk_costs_a_bounded_queue_and_gets_every_block_later(open_cache, monkeypatch):
    monkeypatch.setattr(disk_tier, "MAX_QUEUED_BYTES", 2 * SIZE)
    cache = open_cache(memory=5)
    cache.is_stalled = True
    text = "aaaabbbbccccddddeeeeffffgggg"
    with pytest.raises(Problem) as refusal:
        cache.save(text + "hhhh")
    assert refusal.value.code == Code.RATE_LIMITED
    assert cache.found(text + "hhhh") == text and cache.count("blocks") == [5, 0]
    assert cache.read(entry := cache.last("aaaa")) == content(entry.block.name)
    cache.is_stalled = False
    cache.catch_up()
    cache.save(text + "hhhh")
    assert open_cache().found(text + "hhhh") == text + "hhhh"


@pytest.mark.parametrize(("memory", "disk"), [(0, 6), (3, 8), (8, 3)])
def test_the_files_end_up_as_the_index_has_them_however_the_disk_lags(
    open_cache, tmp_path, monkeypatch, memory, disk
):
    monkeypatch.setattr(disk_tier, "MAX_QUEUED_BYTES", 2 * SIZE)
    cache, randomness = open_cache(memory=memory, disk=disk), random.Random(0)
    cache.is_stalled, work = True, None
    for _ in range(600):
        text = "".join(randomness.choices(["aaaa", "bbbb", "c"], k=randomness.randint(1, 4)))
        with contextlib.suppress(Problem):
            cache.save(text)
        for block in cache.tree.find(ROOT, text.encode()):
            assert cache.read(cache.entry(block.name, "verifier", SCOPE)) == content(block.name)
        if randomness.random() < 0.2 and cache.tree.entries:
            cache.discard(randomness.choice(list(cache.tree.entries)))
        # The index changes between the taking of each piece of work and its end.
        for _ in range(randomness.choice((0, 1, 4))):
            if work:
                with monkeypatch.context() as patch:
                    if randomness.random() < 0.1:
                        patch.setattr(DiskFiles, "write", refuse)
                    cache.disk.perform(work)
                cache.finish_disk_work(work)
            work = cache.disk.take_work()
        assert len(list(tmp_path.glob("cache/blocks/*"))) <= disk
    if work:
        cache.disk.perform(work)
        cache.finish_disk_work(work)
    cache.is_stalled = False
    cache.catch_up()
    listed = {name for name in cache.tree.entries if name in cache.disk}
    assert listed and listed == {path.name for path in tmp_path.glob("cache/blocks/*")}
    assert listed == set(open_cache(memory=memory, disk=disk).tree.entries)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (lmdb.verify, "verify", OSError(errno.EIO, "Input/output error")),
        (lmdb.verify, "verify", OSError(errno.EMFILE, "Too many open files")),
        (lmdb, "open", lmdb.MemoryError("Cannot allocate memory")),
    ],
)
def test_a_passing_error_at_the_start_loses_no_block(open_cache, monkeypatch, owner, name, error):
    open_cache().save("aaaaAAAA")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, Mock(side_effect=error))
        cache = open_cache()
        cache.save("aaaabbbb")
        assert cache.count("blocks") == [2, 0]
    cache.age(10)
    cache.catch_up()
    assert cache.found("aaaaAAAA") == "aaaaAAAA"
    cache.note_unreadable(cache.last("aaaaAAAA"), OSError(errno.EIO, "Input/output error"))
    assert open_cache().count("blocks") == [0, 3]


def test_blocks_outlive_a_restart_until_their_retention_ends(open_cache, tmp_path):
    cache = open_cache()
    cache.save("aaaaAAAA")
    cache.save("bbbb")
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700
    assert open_cache(now=3000).found("aaaaAAAA") == "aaaaAAAA"
    cache = open_cache(now=4000)
    assert (cache.found("aaaaAAAA"), cache.found("bbbb")) == ("aaaaAAAA", "")
    assert open_cache(now=4000, disk=1).found("aaaaAAAA") == "aaaa"
    open_cache(disk=0)
    assert not (tmp_path / "cache").exists()


def test_what_a_kill_in_mid_write_leaves_is_removed(open_cache, tmp_path):
    cache = open_cache()
    cache.save("aaaaAAAA")
    os.truncate(tmp_path / "cache/blocks" / cache.last("aaaaAAAA").block.name, 10)
    (tmp_path / "cache/blocks" / f"kv.{'0' * 32}").write_bytes(b"no index entry yet")
    assert open_cache().found("aaaaAAAA") == "aaaa"
    assert len(list(tmp_path.glob("cache/blocks/*"))) == 1


def test_a_damaged_index_is_started_afresh(open_cache, tmp_path):
    open_cache().save("aaaa")
    open_cache(disk=0)
    (tmp_path / "cache/index").mkdir(parents=True)
    (tmp_path / "cache/index/data.mdb").write_bytes(b"\xff" * 20_000)
    open_cache().save("bbbb")
    assert open_cache().found("bbbb") == "bbbb"


@pytest.mark.parametrize(("name", "why"), [("format", "a newer sdcpd"), ("notes", "not ours")])
@pytest.mark.parametrize("disk", [0, 100])
def test_a_later_format_or_a_strangers_folder_is_left_alone(
    open_cache, tmp_path, caplog, name, why, disk
):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / name).write_text("2")
    cache = open_cache(disk=disk)
    cache.save("aaaa")
    assert cache.found("aaaa") == "aaaa"
    cache.clear()
    with pytest.raises(OSError, match=why):
        cache.disk.files.wipe()
    assert [path.read_text() for path in (tmp_path / "cache").iterdir()] == ["2"]
    assert (why in caplog.text) == bool(disk)


def refuse(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("owner", "name", "value", "blocks"),
    [
        (os, "pwrite", refuse, [0, 3]),
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20), [3, 0]),
        (disk_files, "INDEX_BYTES", 8192, [3, 0]),
    ],
    ids=["shared memory", "disk", "map"],
)
def test_a_full_tier_costs_one_warning(open_cache, monkeypatch, caplog, owner, name, value, blocks):
    monkeypatch.setattr(owner, name, value)
    cache = open_cache()
    cache.save("aaaabbbbcccc")
    assert cache.count("blocks") == blocks
    assert cache.read(entry := cache.last("aaaabbbbcccc")) == content(entry.block.name)
    assert len(caplog.records) == 1


def test_a_deleted_folder_costs_one_warning_and_fills_again(open_cache, tmp_path, caplog):
    cache = open_cache(memory=0)
    cache.save("aaaaAAAA")
    shutil.rmtree(tmp_path / "cache")
    entry = cache.last("aaaa")
    with pytest.raises(OSError) as raised:
        cache.read(entry)
    cache.note_unreadable(entry, raised.value)
    assert cache.found("aaaaAAAA") == ""
    cache.save("aaaaAAAA")
    assert open_cache().found("aaaaAAAA") == "aaaaAAAA"
    assert len(caplog.records) == 1


def test_a_deletion_that_fails_is_made_later(tmp_path):
    cache = Cache(tmp_path, memory=2, disk=4)
    for number in range(4):
        cache.save(f"{number:04}")
    cache.now = 10_000
    cache.age(10)
    with mock.patch("pathlib.Path.unlink", side_effect=OSError("Input/output error")):
        cache.catch_up()
    assert any((tmp_path / "cache/blocks").iterdir())
    cache.age(10)
    cache.catch_up()
    assert not any((tmp_path / "cache/blocks").iterdir())


def test_a_wipe_beside_a_stray_file_keeps_the_tier(tmp_path):
    cache = Cache(tmp_path)
    cache.save("abcd")
    cache.close()
    (tmp_path / "cache/.DS_Store").touch()
    DiskFiles(tmp_path / "cache").wipe()
    with contextlib.closing(Cache(tmp_path)) as cache:
        assert cache.disk.is_open
