"""Measures how much of its speed the daemon keeps while another program writes to its disk."""

import asyncio
import contextlib
import os
import tempfile
import threading
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

import psutil

from sdcpd.bench.beside import Contender, as_contenders, shares_left, take_turns
from sdcpd.bench.figures import MEGABYTE, Figures
from sdcpd.bench.measure import Workload
from sdcpd.bench.own_daemon import Setup, own_daemon
from sdcpd.errors import UserError

CHUNK_BYTES = 1 << 20
# The writer goes over one file of this many chunks again and again, and flushes it each time.
NUM_CHUNKS = 256
# For the writer to fill the disk's queue before a request is timed.
HEAD_START_S = 0.5


class DiskWriter:
    """Writes as fast as the disk takes it, as a backup or a download would, and counts how much."""

    def __init__(self, folder: Path) -> None:
        self.num_bytes = 0
        self.seconds = 0.0
        self._folder = folder

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        stop = threading.Event()
        writer = asyncio.create_task(asyncio.to_thread(self._write_until, stop))
        try:
            await asyncio.sleep(HEAD_START_S)
            yield
        finally:
            stop.set()
            await writer

    def _write_until(self, stop: threading.Event) -> None:
        chunk = os.urandom(CHUNK_BYTES)  # A file system may compress zeros away.
        started = time.monotonic()
        try:
            with tempfile.TemporaryFile(dir=self._folder, buffering=0) as file:
                while not stop.is_set():
                    file.seek(0)
                    self.num_bytes += sum(file.write(chunk) for _ in range(NUM_CHUNKS))
                    os.fsync(file.fileno())
        except OSError as error:
            raise UserError(f"The benchmark cannot write to {self._folder}: {error}") from None
        self.seconds += time.monotonic() - started


async def disk(setup: Setup, workload: Workload) -> Figures:
    """Times each server with the disk idle and with it busy, and takes turns at which is first."""
    _check_is_on_a_disk(setup.folder)
    writer = DiskWriter(setup.folder)
    peers = await as_contenders(setup.peers)
    async with own_daemon(setup) as daemon:
        # Without drafts every token is a commit, and no luck in drafting hides the difference.
        own = Contender(replace(daemon.server, extra={"speculative": False}))
        await take_turns([own, *peers], writer.writing, workload)
    return shares_left(own, peers, "disk") | {
        "longest pause, disk idle, s": max(sample.longest_pause_s for sample in own.idle),
        "longest pause, disk busy, s": max(sample.longest_pause_s for sample in own.busy),
        "written by the other program, MB a second": writer.num_bytes / MEGABYTE / writer.seconds,
    }


def _check_is_on_a_disk(folder: Path) -> None:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    if mounts and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs":
        raise UserError(f"{folder} is in memory. Set TMPDIR to a folder on the disk to measure.")
