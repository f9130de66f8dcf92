"""Real processes are killed and frozen in mid-stream, and the text must not change."""

import functools
import signal
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from cryptography import x509
from prometheus_client.parser import text_string_to_metric_families

from sdcpd.transport.certificates import Authority
from sdcpd.transport.identity import Identity, Role
from tests.support.commit_logs import num_committed
from tests.support.daemon import BY_MODEL, Daemon, free_port, is_gone, joined, sdcpd, wait_for
from tests.support.held_stream import HeldStream, processes

PROMPT = "Write a long story about a lighthouse."
SEEDED = {"temperature": 0.8, "seed": 11}
LENGTH = 250


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, capitals_model):
    folder = tmp_path_factory.mktemp("recovery")
    with Daemon(folder, capitals_model, capitals_model, capitals_model) as running:
        yield running


@functools.cache
def undisturbed(daemon, **sampling):
    reply = daemon.chat(PROMPT, max_tokens=LENGTH, extra={"speculative": False}, **sampling)
    assert reply.usage.completion_tokens == LENGTH
    return reply.choices[0].message.content


def held(daemon, **sampling):
    options = {"max_tokens": LENGTH, "extra": {"cache_prompt": False}, **sampling}
    return HeldStream(daemon, PROMPT, undisturbed(daemon, **sampling), **options)


def num_failovers(daemon):
    return daemon.status()["sessions"]["failovers"]


@pytest.mark.parametrize(
    ("number", "sampling"),
    [(signal.SIGKILL, {}), (signal.SIGKILL, SEEDED), (signal.SIGSTOP, {})],
    ids=["killed", "killed and seeded", "frozen"],
)
def test_a_stream_outlives_its_verifier(daemon, number, sampling):
    failovers = num_failovers(daemon)
    stream = held(daemon, **sampling)
    stream.verifier.send_signal(number)
    stream.assert_ends_unchanged()
    stream.assert_drafting_went_on()
    assert num_failovers(daemon) == failovers + 1
    wait_for(lambda: is_gone(stream.verifier))


@pytest.mark.parametrize(
    ("number", "sampling"),
    [(signal.SIGKILL, SEEDED), (signal.SIGSTOP, {})],
    ids=["killed and seeded", "frozen"],
)
def test_another_drafter_takes_over_a_stream(daemon, number, sampling):
    def busy_drafters():
        return [each for each in daemon.instances("drafter") if each.get("load")]

    wait_for(lambda: not busy_drafters())
    failovers = num_failovers(daemon)
    stream = held(daemon, **sampling)
    (busy,) = wait_for(busy_drafters)
    victim = psutil.Process(busy["pid"])
    victim.send_signal(number)
    stream.verifier.resume()
    stream.assert_ends_unchanged()
    stream.assert_drafting_went_on()
    assert num_failovers(daemon) == failovers
    wait_for(lambda: is_gone(victim))


def test_a_stream_outlives_every_drafter_and_their_replacements_draft(daemon):
    failovers = num_failovers(daemon)
    stream, victims = held(daemon), processes(daemon, "drafter")
    for victim in victims:
        victim.kill()
    stream.verifier.resume()
    stream.assert_ends_unchanged()
    assert num_failovers(daemon) == failovers
    wait_for(lambda: all(map(is_gone, victims)))
    stream = held(daemon)
    stream.verifier.resume()
    stream.assert_ends_unchanged()
    stream.assert_drafting_went_on()


def test_a_machine_that_sleeps_goes_on_where_it_was(daemon):
    stream = held(daemon)
    before, everyone = daemon.status(), daemon.processes()
    for process in everyone:
        process.suspend()
    time.sleep(12)  # longer than a status lasts, and than any call waits
    for process in everyone:
        process.resume()
    stream.assert_ends_unchanged()
    after = daemon.status()
    assert after["sessions"]["failovers"] == before["sessions"]["failovers"]
    assert [each["pid"] for each in after["instances"]] == [e["pid"] for e in before["instances"]]


def test_certificates_found_expired_are_renewed_while_serving(daemon):
    folders = [daemon.state / "instances" / name for name in ("router", "verifier")]
    authority = Authority(daemon.state / "authority")
    stream = held(daemon)
    for folder in folders:
        identity = Identity(Role(folder.name), daemon.instances(folder.name)[0]["uri"])
        authority.issue(identity, folder, now=datetime.now(UTC) - timedelta(400))
    stream.verifier.kill()  # so that new handshakes are needed
    stream.assert_ends_unchanged()
    for folder in folders:
        certificate = x509.load_pem_x509_certificate((folder / "cert.pem").read_bytes())
        assert certificate.not_valid_after_utc > datetime.now(UTC)


def test_a_spare_verifier_takes_over_and_the_deposed_one_commits_nothing(
    daemon, capitals_model, tmp_path
):
    def own_status():
        return daemon.instances("verifier")[0]

    def proposals_verified_by(uri):
        metrics = text_string_to_metric_families(daemon.send("/metrics").read().decode())
        return sum(
            sample.value
            for family in metrics
            for sample in family.samples
            if (sample.name, sample.labels) == ("sdcpd_draft_length_count", {"verifier": uri})
        )

    uri = f"https://127.0.0.1:{free_port()}/"
    with joined(daemon, "verifier", capitals_model, tmp_path, uri):
        stream = held(daemon, **SEEDED)
        first_epoch = stream.log.records()[0]["epoch"]
        # The fence is not enough: a verifier that woke right after it would be chosen again.
        wait_for(lambda: num_committed(r for r in stream.log.records() if r["epoch"] > first_epoch))
        stream.verifier.resume()  # it wakes in the middle of a round that it would now commit
        stream.assert_ends_unchanged()
        wait_for(lambda: own_status().get("load") == 0, 70)
        assert own_status()["pid"] == stream.verifier.pid
        records = stream.log.records()
        epochs = [record["epoch"] for record in records]
        assert epochs == sorted(epochs) and num_committed(records) == LENGTH
        wait_for(lambda: proposals_verified_by(uri))
    wait_for(lambda: len(daemon.instances("verifier")) == 1)


def test_a_drafter_from_elsewhere_drafts_with_its_rows_sent_over_tls(model_135m, tmp_path):
    uri = f"https://127.0.0.1:{free_port()}/"
    with (
        Daemon(tmp_path, model_135m, "none", trusted_drafters=uri, context=1024) as daemon,
        joined(daemon, "drafter", model_135m, tmp_path, uri),
    ):
        reply = daemon.client.completions.create(
            model="any",
            prompt="one two three four five " * 8,
            temperature=0.5,
            max_tokens=40,
            extra_body=BY_MODEL,
        )
        assert reply.timings["draft_n_accepted"] > 0
        wait_for(lambda: daemon.instances("drafter")[1]["acceptance"] > 0)
        flags = ("--credentials", tmp_path / "drafter", "--router", uri, "--model", model_135m)
        assert "--role verifier" in sdcpd("verifier", *flags, status=78).stderr
