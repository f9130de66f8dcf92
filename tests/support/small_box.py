"""Runs sdcpd as if under a limit of BOX_BYTES, against which its children's real use counts."""

import contextlib
import os
import re
import runpy
from pathlib import Path

import psutil

from sdcpd.planning import hardware


def available_bytes():
    used_kib = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            totals = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            used_kib += sum(map(int, re.findall(r"Pss_Anon: +(\d+)", totals)))
    return int(os.environ["BOX_BYTES"]) - 1024 * used_kib


if __name__ == "__main__":
    hardware.available_bytes = available_bytes
    runpy.run_module("sdcpd", run_name="__main__")
