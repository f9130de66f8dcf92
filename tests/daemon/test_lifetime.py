import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import cbor2
import psutil
import pytest

from tests.conformance.actors import CBOR, base64url
from tests.support.daemon import Daemon, is_gone, sdcpd, wait_for


def endless(daemon):
    stream = daemon.client.completions.create(model="any", prompt="a", temperature=1, stream=True)
    next(stream)
    return stream


def files_written_by(processes):
    """The paths that they hold open for writing, or have mapped as shared memory."""
    paths = set()
    for process in processes:
        paths |= {file.path for file in process.open_files() if file.mode != "r"}
        paths |= {map.path for map in process.memory_maps(grouped=False) if map.perms == "rw-s"}
    return set(map(Path, paths - {"/dev/zero"}))  # how Linux names shared memory that has no file


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_everything_and_leaves_nothing(tmp_path, tiny_model, number):
    (temporary := tmp_path / "temporary").mkdir()
    with Daemon(tmp_path, tiny_model, tiny_model, tiny_model, TMPDIR=temporary) as daemon:
        instances, processes = daemon.status()["instances"], daemon.processes()
        assert [each["role"] for each in instances] == ["router", "verifier", "drafter", "drafter"]
        assert {each["pid"] for each in instances} < {process.pid for process in processes}
        assert len({each["uri"] for each in instances}) == 4
        stream = endless(daemon)
        verifier = psutil.Process(instances[1]["pid"])
        if number == signal.SIGINT:
            verifier.suspend()
        written = files_written_by(processes) - {daemon.log}
        elsewhere = [path for path in written if not path.is_relative_to(daemon.state)]
        assert elsewhere, "the shared memory was not found"
        assert (daemon.state / "running.json").exists()
        daemon.process.send_signal(number)
        assert daemon.process.wait(40) == 0
        stream.close()
    assert all(map(is_gone, processes))
    assert [path for path in elsewhere if path.exists()] == []
    assert not any(temporary.iterdir()) and not (daemon.state / "running.json").exists()


def test_after_a_kill_no_worker_lingers_and_the_next_start_is_clean(tmp_path, tiny_model):
    with Daemon(tmp_path, tiny_model, tiny_model) as daemon:
        expected = daemon.say("Hi", max_tokens=20)
        authority = (daemon.state / "authority/ca.pem").read_bytes()
        stream, processes = endless(daemon), daemon.processes()
        psutil.Process(daemon.instances("verifier")[0]["pid"]).suspend()
        daemon.process.kill()
        wait_for(lambda: all(map(is_gone, processes)), 10)
        stream.close()
    with Daemon(tmp_path, tiny_model) as daemon:
        assert daemon.say("Hi", max_tokens=20) == expected
        assert daemon.instances("drafter")[0]["model"] == "lookup"
        assert (daemon.state / "authority/ca.pem").read_bytes() == authority


def test_health_says_503_while_loading_and_a_signal_stops_the_load(tmp_path, model_135m):
    daemon = Daemon(tmp_path, model_135m).launch()
    assert wait_for(daemon.health) == 503
    assert daemon.client.models.list().data
    processes = wait_for(lambda: daemon.processes()[1:])
    daemon.stop()
    assert daemon.process.returncode == 0 and all(map(is_gone, processes))


def test_a_request_waits_while_the_default_model_loads(tmp_path, capitals_model):
    daemon = Daemon(tmp_path, capitals_model).launch()
    try:
        assert wait_for(daemon.health) == 503
        assert re.fullmatch("[A-Z]{5}", daemon.say("Hi", max_tokens=5))
    finally:
        daemon.stop()


def test_a_start_that_cannot_work_says_what_to_do(tiny_daemon, tmp_path, tiny_model):
    def refusal(*flags, status=1, model=tiny_model, state=tmp_path / "state", port=0):
        where = ("--model", model, "--state-dir", state, "--port", port)
        return sdcpd("serve", *where, *flags, status=status).stderr

    assert "Another sdcpd is using" in refusal(state=tiny_daemon.state)
    assert "change --port" in refusal(port=tiny_daemon.port)
    assert "from 2 to 1024" in refusal("--context", 2000, status=78)
    assert "SDCPD_API_KEYS" in refusal("--host", "0.0.0.0", status=78)

    damaged = tmp_path / "damaged.gguf"
    damaged.write_bytes(tiny_model.read_bytes()[:-1000])
    assert "is truncated" in refusal(model=damaged)
    damaged.write_bytes(tiny_model.read_bytes().replace(b"llama", b"later"))
    assert "choose another model" in refusal(model=damaged)


def test_curl_speaks_to_the_running_daemon_with_an_issued_certificate(tiny_daemon, tmp_path):
    uri = "https://127.0.0.1:9/"
    issue = ("cert", "issue", "--state-dir", tiny_daemon.state, "--role", "drafter", "--uri", uri)
    sdcpd(*issue, "--out", tmp_path)

    def curl(url, *options, body=b""):
        trust = ("--cacert", "ca.pem", "--cert", "cert.pem", "--key", "key.pem", "--noproxy", "*")
        output = ("-sS", "-w", "\n%{http_version} %{http_code}", "-H", f"Content-Type: {CBOR}")
        command = ["curl", *trust, *output, "--data-binary", "@-", *options, url]
        return subprocess.check_output(command, cwd=tmp_path, input=body).decode().split("\n")

    status = {"instance": uri, "role": 1, "load": 100, "queue": 0, "ttl_ms": 1}
    path = f"instances/{base64url(uri.encode())}/status"
    router, verifier = (tiny_daemon.instances(role)[0]["uri"] for role in ("router", "verifier"))
    assert curl(router + path, "-X", "PUT", body=cbor2.dumps(status)) == ["", "2 204"]
    problem, outcome = curl(verifier + "sessions", body=b"\xa0")
    assert (outcome, json.loads(problem)["status"]) == ("2 403", 403)
    wait_for(lambda: len(tiny_daemon.instances("drafter")) == 1)


def test_llama_cpps_kernels_serve_when_ours_are_off(tmp_path, capitals_model):
    """test_cache.py has them answer with a real model."""
    with Daemon(tmp_path, capitals_model, capitals_model, kernels="off") as daemon:
        assert re.fullmatch("[A-Z]{20}", daemon.say("Hi", max_tokens=20))
        for worker in daemon.status()["instances"][1:]:
            assert worker["kernels"] == "llama.cpp (ours are turned off)"
        assert "kernels: llama.cpp (ours are turned off)" in daemon.log.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread times from /proc")
def test_a_worker_on_llama_cpps_kernels_has_one_team_of_compute_threads(tmp_path, tiny_model):
    def count_threads(threads):
        with Daemon(tmp_path, tiny_model, threads=threads, kernels="off") as daemon:
            daemon.say("Hi", max_tokens=5)
            return psutil.Process(daemon.instances("verifier")[0]["pid"]).num_threads()

    assert count_threads(5) - count_threads(2) == 3


def test_a_full_queue_gets_429_and_the_daemon_goes_on(tmp_path, tiny_model):
    with Daemon(tmp_path, tiny_model, sessions=1) as daemon:
        verifier = psutil.Process(daemon.instances("verifier")[0]["pid"])
        verifier.suspend()
        request = {"prompt": "a", "max_tokens": 1, "stream": True}
        responses = [daemon.send("/v1/completions", request) for _ in range(130)]
        responses[-2].close()  # a client that leaves the queue gives its place up
        wait_for(lambda: daemon.status()["sessions"]["queued"] == 127, 3)
        verifier.resume()
        assert [response.status for response in responses] == [200] * 129 + [429]
        assert responses[-1].headers["Retry-After"]
        assert all(b"[DONE]" in response.read() for response in responses[:-2])


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("serve.daemon", {"ml_dtypes", "huggingface_hub"}),
        ("worker.main", {"ml_dtypes", "aiohttp", "rich"}),
    ],
)
def test_a_start_does_not_wait_for_slow_imports_that_it_does_not_need(module, unwanted):
    code = f"import sys, sdcpd.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numpy" in loaded and not unwanted.intersection(loaded)
