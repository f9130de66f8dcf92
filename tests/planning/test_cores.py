"""Processors with two kinds of core, as Linux describes them. The test machine has one kind."""

import os
import sys

import pytest

from sdcpd.planning import hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux describes its cores")

SIBLINGS = "system/cpu/cpu{}/topology/thread_siblings_list"
# Six performance cores of two threads each, and eight efficiency cores.
INTEL = {"cpu_core/cpus": "0-11"} | {
    SIBLINGS.format(cpu): f"{cpu & ~1}-{cpu | 1}" if cpu < 12 else cpu for cpu in range(20)
}
ARM = {
    f"system/cpu/cpu{cpu}/cpu_capacity": capacity
    for cpu, capacity in enumerate([400] * 4 + [850] * 3 + [1024])
}
ONE_KIND = {SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}


@pytest.mark.parametrize(
    ("files", "allowed", "threads", "bound_to"),
    [
        (INTEL, range(20), 6, range(12)),
        (INTEL, range(8, 16), 2, range(8, 12)),
        (INTEL, range(12, 20), 8, range(12, 20)),
        (ARM, range(8), 4, range(4, 8)),
        (ARM, range(3), 3, range(3)),
        (ONE_KIND, range(8), 4, range(8)),
        ({}, range(5), 5, range(5)),
    ],
)
def test_threads_follow_the_performance_cores(
    tmp_path, monkeypatch, files, allowed, threads, bound_to
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    bindings = []
    monkeypatch.setattr(hardware, "DEVICES", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "none")
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: bindings.append(cpus))

    assert hardware.default_threads() == threads
    hardware.keep_to_performance_cores(threads + 1)
    assert bindings == []
    hardware.keep_to_performance_cores(threads)
    assert bindings == [set(bound_to)]
