"""A real daemon under tight limits, and the users behind its connections."""

import contextlib
import http.client
import json
import os
import resource
import socket
import subprocess
import sys
from functools import partial
from urllib.parse import urlsplit

import pytest

from sdcpd.serve.socket_owners import SocketOwners
from tests.daemon.test_cache import complete
from tests.support import daemon as support
from tests.support.daemon import COMMAND, Daemon, wait_for
from tests.support.secret_prompts import held_answer, holders, secret, text_of

LIMITS = "ulimit -n 256 && ulimit -S -n 64 && ulimit -v 921600"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.fixture(scope="module")
def limited(tmp_path_factory, capitals_model):
    daemon = Daemon(tmp_path_factory.mktemp("limited"), capitals_model, "none")
    with contextlib.ExitStack() as running:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                support, "COMMAND", ("sh", "-c", f'{LIMITS} && exec "$@"', "sh", *COMMAND)
            )
            running.enter_context(daemon)
        yield daemon


def test_idle_connections_lock_out_no_client_and_no_worker(limited):
    serve = limited.processes()[0]
    assert serve.rlimit(resource.RLIMIT_NOFILE) == (256, 256)
    sdcp_port = urlsplit(limited.instances("router")[0]["uri"]).port
    unfinished = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    with contextlib.ExitStack() as idle:
        with held_answer(limited, secret(1)) as (stream, verifier):
            for port, sent, count in [
                (limited.port, unfinished, 70),
                (limited.port, b"", 110),
                (sdcp_port, b"", 80),
            ]:
                for _ in range(count):
                    idle.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(sent)
            verifier.kill()
        text = text_of(stream)
        assert text == complete(limited, secret(1), max_tokens=len(text))[0] and len(text) == 400
        assert serve.num_fds() < 200
    assert limited.log.read_text().count("connections are taken") == 2


def post_as(user, daemon, path, body):
    """Sends a request over a socket that the user has made, and returns the response."""
    connection = http.client.HTTPConnection("127.0.0.1")
    os.seteuid(user)
    try:
        connection.sock = socket.socket()
    finally:
        os.seteuid(0)
    connection.sock.connect(("127.0.0.1", daemon.port))
    connection.request("POST", path, json.dumps(body), {"Connection": "close"})
    return connection.getresponse()


@needs_root
def test_each_user_has_a_cache_of_their_own_until_it_is_cleared(limited):
    def num_cached(user, prompt):
        with post_as(
            user, limited, "/v1/completions", {"prompt": prompt, "max_tokens": 1}
        ) as reply:
            return json.load(reply)["timings"]["cache_n"]

    users = (0, 1000, 1001)
    assert [num_cached(user, secret(2)) for user in users] == [0, 0, 0]
    assert [num_cached(user, secret(2)) for user in users] == [199, 199, 199]

    # This answer's KV is offered for saving only after the clearing.
    with held_answer(limited, secret(3), partial(post_as, 1000, limited)) as (stream, _):
        key = json.loads((limited.state / "running.json").read_text())["key"]
        assert limited.send("/cache", headers={"X-Api-Key": key}, method="DELETE").status == 200
    assert text_of(stream)
    assert [num_cached(user, secret(2)) for user in users] == [0, 0, 0]
    wait_for(lambda: "cache" in holders(limited, secret(2)))
    assert "cache" not in holders(limited, secret(3))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_only_an_open_socket_of_this_machine_has_an_owner(host):
    family = socket.getaddrinfo(host, 0)[0][0]
    try:
        listener = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"this machine lacks {host}")
    with listener, contextlib.closing(SocketOwners.open(listener)) as owners:
        ours = listener.getsockname()
        with socket.create_connection(ours[:2]) as client:
            theirs = client.getsockname()
            assert owners.owner(theirs, ours) == os.geteuid()
            assert owners.owner(theirs, (host, 1, *ours[2:])) is None
            assert owners.owner(ours, (host, 1, *ours[2:])) is None  # Only a listener is there.
        assert owners.owner(theirs, ours) is None


def test_running_out_of_address_space_names_the_limit():
    code = """
import resource
from sdcpd.serve.startup import run_with_signals

async def work(signals):
    bytes(1 << 30)

resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
run_with_signals(work)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "UserError: Memory ran out, because `ulimit -v`" in done.stderr
