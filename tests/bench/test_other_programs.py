from types import SimpleNamespace

import psutil
import pytest

from sdcpd.bench import beside, busy_disk
from sdcpd.bench.busy_core import busy_program, fixed_counts
from sdcpd.bench.measure import Workload, describe_servers, measure
from sdcpd.bench.own_daemon import Setup
from sdcpd.bench.prompts import Prompt
from sdcpd.bench.suites import SUITES
from sdcpd.errors import UserError

WORKLOAD = Workload([Prompt("qa", text) for text in ("One", "Two", "Three", "Four")], max_tokens=40)


def mount(monkeypatch, folder, file_system):
    mounts = [("/", "ext4"), (str(folder), file_system)]
    partitions = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)


@pytest.mark.slow
async def test_the_disk_suite_writes_beside_a_daemon_and_a_peer_and_leaves_no_file(
    tmp_path, capitals_model, tiny_daemon, monkeypatch
):
    asked = []

    async def noting(server, prompt, fields):
        asked.append((server.name, prompt.text))
        return await measure(server, prompt, fields)

    mount(monkeypatch, tmp_path, "ext4")
    monkeypatch.setattr(busy_disk, "NUM_CHUNKS", 1)
    monkeypatch.setattr(busy_disk, "HEAD_START_S", 0.01)
    monkeypatch.setattr(beside, "measure", noting)
    peers = describe_servers({"peer": tiny_daemon.url}, {}, {})
    figures = await SUITES["disk"](Setup(tmp_path, capitals_model, peers=peers), WORKLOAD)
    idle, busy = (figures[f"tokens a second, disk {state}"] for state in ("idle", "busy"))
    ours, theirs = (figures[whose + beside.SHARE_LEFT] for whose in ("", "peer: "))
    assert ours.value == busy / idle > 0 and ours.pairs == 2
    assert figures["our share over that of peer"].value == ours.value / theirs.value
    assert figures["written by the other program, MB a second"] > 0
    assert [text for name, text in asked if name == "peer"] == ["Four", "One", "Two", "Three"]
    assert not list(tmp_path.glob("tmp*"))


async def test_a_folder_in_memory_is_refused(tmp_path, monkeypatch):
    mount(monkeypatch, tmp_path, "tmpfs")
    with pytest.raises(UserError, match="Set TMPDIR"):
        await SUITES["disk"](Setup(tmp_path), WORKLOAD)


@pytest.mark.slow
async def test_the_core_suite_sets_the_daemon_against_one_with_fixed_threads(
    tmp_path, capitals_model, monkeypatch
):
    monkeypatch.setenv("SDCPD_OWN_DRAFTERS", "false")  # Fewer processes start sooner.
    figures = await SUITES["core"](Setup(tmp_path, capitals_model, threads=1), WORKLOAD)
    own, fixed = (
        figures[f"tokens a second, core busy{which}"] for which in ("", ", threads fixed at 1")
    )
    assert figures["against the best fixed number of threads"].value == own / fixed
    assert figures[beside.SHARE_LEFT].pairs == 4


async def test_the_busy_program_runs_only_within_its_block():
    before = set(psutil.Process().children())
    async with busy_program():
        (program,) = set(psutil.Process().children()) - before
        assert program.is_running()
    assert not program.is_running()


def test_half_all_but_one_and_all_threads_are_fixed():
    assert [fixed_counts(threads) for threads in (1, 2, 8)] == [[1], [1, 2], [4, 7, 8]]
