"""Loads that are disturbed, on real processes."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.daemon import Daemon, wait_for
from tests.support.tiny_gguf import write_gguf


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    paths = [write_gguf(folder / f"{name}.gguf", alphabet=name, num_layers=1) for name in "ab"]
    tables = "".join(f'[[models]]\nmodel = "{path}"\n' for path in paths)
    (folder / "sdcpd.toml").write_text(tables)
    flags = ("--config", folder / "sdcpd.toml")
    with Daemon(folder, None, flags=flags, models_dir=folder / "store") as running:
        yield running


def complete(daemon, model):
    with daemon.send("/v1/completions", {"model": model, "prompt": "Hi", "max_tokens": 3}) as reply:
        body = json.load(reply)
        return reply.status, body["choices"][0]["text"] if reply.status == 200 else body


def unload(daemon, model):
    daemon.send("/api/generate", {"model": model, "keep_alive": 0}).close()


@contextlib.contextmanager
def killing(daemon, module, count):
    """Kills the next `count` children that run this module, as each starts."""
    serve = psutil.Process(daemon.process.pid)
    known, killed, is_over = set(serve.children()), [], threading.Event()

    def kill():
        while len(killed) < count and not is_over.wait(0.005):
            for child in set(serve.children()) - known:
                with contextlib.suppress(psutil.Error):
                    if module in child.cmdline():
                        child.kill()
                        known.add(child)
                        killed.append(child)

    with ThreadPoolExecutor() as pool:
        killer = pool.submit(kill)
        try:
            yield
        finally:
            is_over.set()
    killer.result()
    assert len(killed) == count


@pytest.mark.parametrize(
    ("module", "count", "status"),
    [
        ("sdcpd.processes.forking.fork_server", 1, 200),
        ("sdcpd.processes.forking.fork_server", 2, 503),
        # These are the lookup drafter's, which is then no longer waited for.
        ("sdcpd.worker.main", 2, 200),
    ],
)
def test_a_kill_during_a_load_is_survived_or_is_a_503(daemon, module, count, status):
    unload(daemon, "b")
    with killing(daemon, module, count):
        assert complete(daemon, "b")[0] == status
    assert (daemon.health(), complete(daemon, "a")) == (200, (200, "aaa"))


def test_sigterm_lets_a_request_whose_model_is_loading_have_its_answer(daemon):
    unload(daemon, "b")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(complete, daemon, "b")
        wait_for(lambda: daemon.status()["sessions"]["queued"], pause_s=0.002)
        daemon.process.send_signal(signal.SIGTERM)
        assert reply.result() == (200, "bbb")
    assert daemon.process.wait(60) == 0


def test_a_request_that_a_stop_cannot_wait_for_gets_a_503(daemon):
    if daemon.process.poll() is not None:
        daemon.__enter__()
    unload(daemon, "b")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(complete, daemon, "b")
        wait_for(lambda: daemon.status()["sessions"]["queued"], pause_s=0.002)
        daemon.process.send_signal(signal.SIGINT)
        status, body = reply.result()
    assert status == 503 and "shutting down" in body["error"]["message"]
