"""What a real daemon's files still hold of a prompt, found by searching their bytes."""

import contextlib
import json
import os
import signal
from pathlib import Path

from tests.daemon.test_cache import complete
from tests.support.daemon import Daemon, sdcpd, wait_for
from tests.support.secret_prompts import held_answer, holders, secret, text_of

# Imported by every process of a daemon, which then finds itself as on macOS.
WITHOUT_MEMFD = "import os; del os.memfd_create"


def saved(daemon, prompt):
    complete(daemon, prompt, max_tokens=2)
    wait_for(lambda: holders(daemon, prompt) == {"commit-logs", "cache"})
    return prompt


def test_clearing_and_stopping_leave_no_token_of_a_finished_request(tmp_path, capitals_model):
    with Daemon(tmp_path, capitals_model, "none") as daemon:
        key = json.loads((daemon.state / "running.json").read_text())["key"]
        cleared, running = saved(daemon, secret(1)), secret(2)
        with held_answer(daemon, running) as (stream, _):
            assert daemon.send("/cache", headers={"X-Api-Key": key}, method="DELETE").status == 200
            assert holders(daemon, cleared) == set()
            assert holders(daemon, running) == {"commit-logs"}
        text = text_of(stream)
        assert text == complete(daemon, running, max_tokens=400, cache_prompt=False)[0]

        finished, unfinished = saved(daemon, secret(3)), secret(4)
        with held_answer(daemon, unfinished):
            daemon.process.send_signal(signal.SIGINT)
            wait_for(lambda: daemon.health() == 503)
            daemon.process.send_signal(signal.SIGINT)
            assert daemon.process.wait(60) == 0
    # The worker saved nothing more of the session that began before the clearing.
    assert holders(daemon, cleared) == holders(daemon, running) == set()
    assert holders(daemon, finished) == {"cache"}
    assert "commit-logs" in holders(daemon, unfinished)

    sdcpd("cache", "clear", state_dir=daemon.state)
    assert holders(daemon, finished) == holders(daemon, unfinished) == set()


def test_without_memfd_and_a_disk_tier_no_file_gets_kv(tmp_path, capitals_model, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_MEMFD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with Daemon(tmp_path, capitals_model, "none", cache_disk=0, sessions=1, context=256) as daemon:
        expected, _ = complete(daemon, secret(1))
        wait_for(lambda: daemon.status()["cache"]["memory"]["blocks"] == 2)
        complete(daemon, secret(2))
        text, timings = complete(daemon, secret(1))
        assert text == expected and timings["cache_n"] > 100

        descriptors = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
        nameless = [path for path in descriptors if is_nameless(path)]
        assert nameless and not any("memfd:" in os.readlink(path) for path in nameless)
        assert sum(len(path.read_bytes().strip(b"\0")) for path in nameless) < 100


def is_nameless(descriptor):
    with contextlib.suppress(FileNotFoundError):
        return os.readlink(descriptor).endswith("(deleted)") and descriptor.is_file()
