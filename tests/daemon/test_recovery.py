"""Real processes are killed and frozen in mid-stream, and the text must not change."""

import contextlib
import signal
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from cryptography import x509

from sdcpd.transport.certificates import Authority
from sdcpd.transport.identity import Identity, Role
from tests.support.daemon import Daemon, free_port, is_gone, sdcpd, start_sdcpd, wait_for

PROMPT = "Write a long story about a lighthouse."
SEEDED = {"temperature": 0.8, "seed": 11}
LENGTH = 90


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, model_360m, model_135m):
    folder = tmp_path_factory.mktemp("recovery")
    with Daemon(folder, model_360m, model_135m, model_135m, context=1024) as running:
        yield running


def interrupted(daemon, fault, **sampling):
    """The text of a stream during which `fault` is called."""
    daemon.wait_until_whole()
    text = ""
    for index, chunk in enumerate(daemon.chat(PROMPT, max_tokens=LENGTH, stream=True, **sampling)):
        text += chunk.choices[0].delta.content or ""
        if index == 1:
            fault()
    return text


def undisturbed(daemon, **sampling):
    reply = daemon.chat(PROMPT, max_tokens=LENGTH, extra={"speculative": False}, **sampling)
    assert reply.usage.completion_tokens == LENGTH
    return reply.choices[0].message.content


def processes(daemon, role):
    return [psutil.Process(each["pid"]) for each in daemon.instances(role)]


@pytest.mark.parametrize(
    ("role", "count", "number", "sampling"),
    [
        ("verifier", 1, signal.SIGKILL, {}),
        ("verifier", 1, signal.SIGKILL, SEEDED),
        ("verifier", 1, signal.SIGSTOP, {}),
        ("drafter", 1, signal.SIGKILL, SEEDED),
        ("drafter", 2, signal.SIGKILL, {}),
        ("drafter", 1, signal.SIGSTOP, {}),
    ],
    ids=lambda value: getattr(value, "name", "seeded" if value == SEEDED else None),
)
def test_a_stream_outlives_its_workers(daemon, role, count, number, sampling):
    daemon.wait_until_whole()
    wait_for(lambda: not any(each["load"] for each in daemon.instances(role)))
    (verifier,), victims = processes(daemon, "verifier"), []
    failovers = daemon.status()["sessions"]["failovers"]

    def fault():
        if role == "drafter":
            verifier.suspend()  # holds the stream until a status says which drafter has it
            wait_for(lambda: any(each["load"] for each in daemon.instances(role)))
        busiest_first = sorted(daemon.instances(role), key=lambda each: -each["load"])
        victims.extend(psutil.Process(each["pid"]) for each in busiest_first[:count])
        for victim in victims:
            victim.send_signal(number)
        if role == "drafter":
            verifier.resume()

    assert interrupted(daemon, fault, **sampling) == undisturbed(daemon, **sampling)
    assert daemon.status()["sessions"]["failovers"] - failovers == (role == "verifier")
    wait_for(lambda: all(map(is_gone, victims)))
    daemon.wait_until_whole()


def test_a_machine_that_sleeps_goes_on_where_it_was(daemon):
    daemon.wait_until_whole()
    before = daemon.status()

    def sleep():
        everyone = daemon.processes()
        for process in everyone:
            process.suspend()
        time.sleep(12)  # longer than a status lasts, and than any call waits
        for process in everyone:
            process.resume()

    assert interrupted(daemon, sleep) == undisturbed(daemon)
    after = daemon.status()
    assert after["sessions"]["failovers"] == before["sessions"]["failovers"]
    assert [each["pid"] for each in after["instances"]] == [e["pid"] for e in before["instances"]]


def test_certificates_found_expired_are_renewed_while_serving(daemon):
    folders = [daemon.state / "instances" / name for name in ("router", "verifier")]

    def expire():
        authority, long_ago = (
            Authority(daemon.state / "authority"),
            datetime.now(UTC) - timedelta(400),
        )
        for folder in folders:
            identity = Identity(Role(folder.name), daemon.instances(folder.name)[0]["uri"])
            authority.issue(identity, folder, now=long_ago)
        processes(daemon, "verifier")[0].kill()  # so that new handshakes are needed

    assert interrupted(daemon, expire) == undisturbed(daemon)
    for folder in folders:
        certificate = x509.load_pem_x509_certificate((folder / "cert.pem").read_bytes())
        assert certificate.not_valid_after_utc > datetime.now(UTC)


@contextlib.contextmanager
def joined(daemon, role, model, folder, uri):
    """A role with nothing of the daemon's but an issued certificate."""
    issue = ("cert", "issue", "--state-dir", daemon.state, "--role", role, "--uri", uri)
    sdcpd(*issue, "--out", folder / role)
    flags = ("--credentials", folder / role, "--router", daemon.instances("router")[0]["uri"])
    own = {"log": folder / f"{role}.log", "state_dir": folder / "own", "models_dir": folder / "own"}
    process = start_sdcpd(role, *flags, "--model", model, "--context", 1024, **own)
    try:
        yield wait_for(lambda: [e for e in daemon.instances(role) if e["uri"] == uri])[0]
    finally:
        process.terminate()
        assert process.wait(20) == 0, own["log"].read_text()
        assert "Traceback" not in own["log"].read_text()


def test_a_spare_verifier_takes_over_and_the_deposed_one_commits_nothing(
    daemon, model_360m, tmp_path
):
    uri = f"https://127.0.0.1:{free_port()}/"
    daemon.wait_until_whole()
    (own,) = processes(daemon, "verifier")
    with joined(daemon, "verifier", model_360m, tmp_path, uri):

        def depose():
            failovers = daemon.status()["sessions"]["failovers"]
            own.suspend()
            wait_for(lambda: daemon.status()["sessions"]["failovers"] > failovers)
            time.sleep(0.3)
            own.resume()

        assert interrupted(daemon, depose, **SEEDED) == undisturbed(daemon, **SEEDED)
        assert not is_gone(own)
        wait_for(lambda: daemon.instances("verifier")[0]["load"] == 0, 70)
        assert (
            f'sdcpd_draft_length_count{{verifier="{uri}"}}'
            in daemon.send("/metrics").read().decode()
        )
    wait_for(lambda: len(daemon.instances("verifier")) == 1)


def test_a_drafter_from_elsewhere_drafts_with_its_rows_sent_over_tls(model_135m, tmp_path):
    uri = f"https://127.0.0.1:{free_port()}/"
    with (
        Daemon(tmp_path, model_135m, trusted_drafters=uri, context=1024) as daemon,
        joined(daemon, "drafter", model_135m, tmp_path, uri),
    ):
        reply = daemon.client.completions.create(
            model="any", prompt="one two three four five " * 8, temperature=0.5, max_tokens=40
        )
        assert reply.timings["draft_n_accepted"] > 0
        wait_for(lambda: daemon.instances("drafter")[1]["acceptance"] > 0, 5)
        flags = ("--credentials", tmp_path / "drafter", "--router", uri, "--model", model_135m)
        assert "--role verifier" in sdcpd("verifier", *flags, status=78).stderr
