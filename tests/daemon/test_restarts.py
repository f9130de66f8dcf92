"""The port stays open from one daemon to the next, if a service manager holds its socket."""

import contextlib
import http.client
import json
import os
import select
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import psutil
import pytest

from sdcpd.config.settings import Config
from sdcpd.errors import ConfigurationError
from sdcpd.serve.held_sockets import HeldSockets
from sdcpd.transport.certificates import Authority
from sdcpd.transport.identity import Identity, Role
from tests.support.background import read_on, text_in
from tests.support.daemon import (
    COMMAND,
    Daemon,
    environment,
    free_port,
    sdcpd,
    start_sdcpd,
    wait_for,
)
from tests.support.held_stream import HeldStream, freeze, processes, thaw

QUESTION = json.dumps({"prompt": "a", "max_tokens": 5, "temperature": 0})
JSON = {"Content-Type": "application/json"}
NUM_CLIENTS = 3
PIECE_BYTES = 1 << 16
# The descriptor arrives as the standard input, which is the only one that Popen can place.
PASS_ON = ("sh", "-c", 'LISTEN_PID=$$ exec "$@" 3<&0 </dev/null', "sh")


class Managed(Daemon):
    """Is started as by systemd: with a socket unit's listener, or else with a store."""

    def __init__(self, folder, model, of_unit=None):
        super().__init__(folder, model)
        self.file, self.model = folder / "sdcpd.toml", model
        self.listener, self.name, self.heard = of_unit, "sdcpd.socket", []
        self.manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.manager.bind("")
        self._settings = {"NOTIFY_SOCKET": "@" + self.manager.getsockname()[1:].decode()}
        if of_unit:
            self.move_to(of_unit.getsockname()[1])
            self.file.write_text("")
        else:
            self._settings["FDSTORE"] = 1
            self.file.write_text(f"port = {self.port}")

    def move_to(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = self.client.with_options(base_url=f"{self.url}/v1")

    def launch(self):
        flags = ("--config", self.file, "--model", self.model, "--state-dir", self.state)
        command, settings = (*COMMAND, "serve", *flags), self._settings
        if self.listener:
            command = PASS_ON + command
            settings = settings | {"LISTEN_FDS": 1, "LISTEN_FDNAMES": self.name}
        with self.log.open("ab") as log:
            streams = {"stdin": self.listener, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(command, env=environment(settings), **streams)
        return self

    def hear(self, start):
        """Obeys the daemon's messages up to one with this start, and returns that."""

        def is_heard():
            if not select.select([self.manager], [], [], 0.1)[0]:
                assert self.process.poll() is None, self.log.read_text()
                return False
            data, descriptors, *_ = socket.recv_fds(self.manager, 4096, 1)
            self.heard.append(message := data.decode())
            if message == f"FDSTOREREMOVE=1\nFDNAME={self.name}":
                self.listener.close()
                self.listener = None
            elif message.startswith("FDSTORE=1\n"):
                assert self.listener is None, "the store is full"
                self.listener = socket.socket(fileno=descriptors[0])
                self.name = message.partition("FDNAME=")[2]
            return message.startswith(start)

        wait_for(is_heard, 300, pause_s=0)
        return self.heard[-1]

    def _is_ready(self):
        return self.hear("READY=1")

    def restart(self):
        self.stop()
        self.launch().hear("READY=1")

    def __exit__(self, *_):
        try:
            super().__exit__()
        finally:
            self.manager.close()
            if self.listener:
                self.listener.close()

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.connect()
        return contextlib.closing(connection)


def ask(connection):
    connection.request("POST", "/v1/completions", QUESTION, JSON)
    return connection


def answer(connection):
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return json.load(response)["choices"][0]["text"]


@pytest.mark.parametrize("holder", ["unit", "store"])
def test_clients_are_answered_through_a_stop_and_a_kill(tmp_path, capitals_model, holder):
    of_unit = socket.create_server(("127.0.0.1", 0)) if holder == "unit" else None
    answers, losses, is_over = [], [], threading.Event()

    def keep_asking(keeps_alive):
        with daemon.connect() as connection:  # Once closed, it connects again by itself.
            while not is_over.is_set():
                try:
                    answers.append(answer(ask(connection)))
                except (ConnectionError, http.client.IncompleteRead) as error:
                    losses.append(error)
                    connection.close()
                if not keeps_alive:
                    connection.close()

    def wait_for_answers():
        wanted = len(answers) + 5 * NUM_CLIENTS
        wait_for(lambda: len(answers) > wanted)

    with Managed(tmp_path, capitals_model, of_unit) as daemon, ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, index > 0) for index in range(NUM_CLIENTS)]
        try:
            wait_for_answers()
            daemon.restart()
            wait_for_answers()
            assert losses == []
            daemon.process.kill()
            daemon.restart()
            wait_for_answers()
        finally:
            is_over.set()
        assert [client.result() for client in clients] == [None] * NUM_CLIENTS
        # Only the requests that the killed daemon had accepted are lost.
        assert len(losses) <= NUM_CLIENTS and ConnectionRefusedError not in map(type, losses)
        assert len(set(answers)) == 1

        _, *children = daemon.processes()
        assert children
        for child in children:
            assert not [name for name in child.environ() if name.startswith(("LISTEN_", "FDSTORE"))]
            assert daemon.port not in [each.laddr.port for each in child.net_connections()]


def test_a_stopping_daemon_answers_its_connections_and_takes_no_more(tmp_path, capitals_model):
    with Managed(tmp_path, capitals_model) as daemon, contextlib.ExitStack() as stack:
        daemon.file.write_text(f"port = {daemon.port}\nstop_seconds = 500")
        sdcpd("reload", "--state-dir", daemon.state)
        stream = HeldStream(daemon, "Hi", daemon.say("Hi", max_tokens=300), max_tokens=300)
        idle, kept = (stack.enter_context(daemon.connect()) for _ in range(2))

        def is_told_to_close(connection):
            connection.request("POST", "/tokenize", json.dumps({"content": "a"}), JSON)
            with connection.getresponse() as response:
                assert response.status == 200 and response.read()
                return response.will_close

        assert not is_told_to_close(idle) and not is_told_to_close(kept)
        daemon.process.terminate()
        wait_for(lambda: is_told_to_close(kept))
        daemon.hear("STOPPING=1")
        late = ask(stack.enter_context(daemon.connect()))
        assert int(daemon.hear("EXTEND_TIMEOUT_USEC=").partition("=")[2]) > 510e6
        assert idle.sock.recv(1) == b""
        thaw(stream.verifier)
        stream.assert_ends_unchanged()
        assert daemon.process.wait(60) == 0
        assert not select.select([late.sock], [], [], 0)[0]
        daemon.launch()
        assert answer(late)


def test_a_background_stream_holds_no_stop_up_and_its_client_waits(tmp_path, capitals_model):
    with Managed(tmp_path, capitals_model) as daemon, ThreadPoolExecutor() as pool:
        daemon.file.write_text(f"port = {daemon.port}\nstop_seconds = 500")
        sdcpd("reload", "--state-dir", daemon.state)
        freeze(*(verifiers := processes(daemon, "verifier")))
        body = {"model": "local", "input": "Hi", "max_output_tokens": 50, "background": True}
        id = daemon.client.responses.create(**body).id
        stream = daemon.client.responses.retrieve(id, stream=True)
        events = [next(stream)]
        daemon.process.terminate()
        with pytest.raises((openai.APIConnectionError, httpx2.TransportError)):
            events.extend(stream)
        thaw(*verifiers)
        rest = pool.submit(read_on, daemon.client, id, events)
        assert daemon.process.wait(60) == 0
        daemon.launch()
        assert len(text_in(rest.result())) == 50


def test_a_command_that_waits_for_the_next_daemon_takes_up_its_key(tmp_path, capitals_model):
    with Managed(tmp_path, capitals_model) as daemon:
        daemon.file.write_text(f"port = {daemon.port}\napi_keys = ['others']")
        daemon.process.kill()
        daemon.process.wait()
        flags, log = ("--state-dir", daemon.state), tmp_path / "commands"
        commands = [start_sdcpd(*words, *flags, log=log) for words in (["ps"], ["cache", "clear"])]
        for command in commands:
            wait_for(psutil.Process(command.pid).net_connections)
        daemon.launch()
        assert [command.wait(120) for command in commands] == [0, 0], log.read_text()


def test_a_hand_over_with_tls_cuts_no_answer_off(tmp_path, capitals_model):
    Authority(tmp_path / "ca").issue(Identity(Role.ROUTER, "https://127.0.0.1:1/"), tmp_path)
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    daemon = Managed(tmp_path, capitals_model)
    files = f"tls_certificate = '{tmp_path}/cert.pem'\ntls_key = '{tmp_path}/key.pem'"
    daemon.file.write_text(f"port = {daemon.port}\nstop_seconds = 500\n{files}")

    def connect():
        connection = http.client.HTTPSConnection("127.0.0.1", daemon.port, context=context)
        return stack.enter_context(contextlib.closing(connection))

    with daemon, contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        expected = answer(ask(idle := connect()))
        silent = stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
        # The response repeats this, and so is larger than the kernel's buffers.
        body = {"input": "a", "max_output_tokens": 1, "metadata": {"a": "a" * 7_000_000}}
        (slow := connect()).request("POST", "/v1/responses", json.dumps(body), JSON)
        slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, PIECE_BYTES)
        response, received = slow.getresponse(), b""
        daemon.process.terminate()
        daemon.hear("STOPPING=1")
        late = pool.submit(lambda: answer(ask(connect())))
        while piece := response.read(PIECE_BYTES):
            received += piece
            time.sleep(0.04)
        assert idle.sock.recv(1) == silent.recv(1) == b""
        assert daemon.process.wait(60) == 0
        daemon.launch()
        assert late.result() == expected
        assert json.loads(received)["metadata"] == body["metadata"]


def test_a_stored_socket_gives_way_to_new_settings(tmp_path, capitals_model):
    with Managed(tmp_path, capitals_model) as daemon:
        old = daemon.port
        daemon.move_to(free_port())
        daemon.file.write_text(f"port = {daemon.port}")
        daemon.restart()
        assert daemon.health() == 200
        assert daemon.listener.getsockname() == ("127.0.0.1", daemon.port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", old))


def test_a_stored_socket_frees_its_port_before_systemd_has_closed_its_copy():
    class Deaf:
        def remove_stored(self, name):
            pass

    with socket.create_server(("127.0.0.1", 0)) as systemds:
        address = systemds.getsockname()
        held = HeldSockets(None, systemds.dup(), has_store=False)
        with held.listener(Config(host="127.0.0.2", port=address[1]), Deaf()) as listener:
            assert listener.getsockname() == ("127.0.0.2", address[1])
        socket.create_server(address).close()


def test_a_units_socket_sets_the_address_unless_the_settings_name_another():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        held, port = HeldSockets(listener, None, has_store=False), listener.getsockname()[1]
        assert held.placed(Config()) == held.placed(Config(port=port)) == Config(port=port)
        assert held.placed(Config(host="localhost")) == Config(host="localhost", port=port)
        for other in Config(port=port - 1), Config(host="0.0.0.0"):
            with pytest.raises(ConfigurationError, match=f"listens on 127.0.0.1 port {port}, but"):
                held.placed(other)


def test_exposure_is_judged_by_the_units_socket(tmp_path, capitals_model):
    exposed = socket.socket()
    # It has the address of every interface, and yet only this machine can reach it.
    exposed.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    exposed.bind(("0.0.0.0", 0))
    exposed.listen()
    daemon = Managed(tmp_path, capitals_model, exposed)
    assert daemon.launch().process.wait(60) == 78
    assert "On 0.0.0.0, anyone" in daemon.log.read_text()
    daemon.file.write_text("api_keys = ['secret']")
    with daemon:
        daemon.file.write_text("")
        assert "On 0.0.0.0, anyone" in sdcpd("reload", "--state-dir", daemon.state, status=1).stderr
        assert daemon.send("/v1/models").status == 401


@pytest.mark.skipif(not shutil.which("systemd-socket-activate"), reason="needs systemd")
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ((), None),
        (("--listen=127.0.0.2:{port}",), "more than one socket"),
        (("--listen={folder}/unix",), "not a listening TCP socket"),
    ],
)
def test_systemds_own_activation(tmp_path, capitals_model, flags, complaint):
    port = free_port()
    command = ["systemd-socket-activate", f"--listen=127.0.0.1:{port}"]
    command += [flag.format(port=port, folder=tmp_path) for flag in flags]
    command += [f"--setenv={name}" for name in os.environ]
    command += [*COMMAND, "serve", "--model", capitals_model, "--state-dir", tmp_path / "state"]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            wait_for(lambda: "Listening on" in (tmp_path / "log").read_text())
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as first:
                ask(first)
                if complaint:
                    assert process.wait(60) == 78 and complaint in (tmp_path / "log").read_text()
                else:
                    assert answer(first)
        finally:
            process.terminate()


def test_another_processs_sockets_are_not_taken(monkeypatch):
    monkeypatch.setenv("LISTEN_PID", str(os.getppid()))
    monkeypatch.setenv("LISTEN_FDS", "1")
    assert not HeldSockets.take().outlive_daemon


def test_a_request_that_waits_for_a_start_that_fails_gets_a_503(tmp_path, capitals_model):
    lacking = tmp_path / "lacking.gguf"
    lacking.write_bytes(capitals_model.read_bytes().replace(b"blk.2.attn_q", b"blk.2.attn_x"))
    daemon = Managed(tmp_path, lacking, socket.create_server(("127.0.0.1", 0)))
    with daemon.manager, daemon.listener, daemon.connect() as connection:
        ask(connection)
        daemon.launch()
        assert connection.getresponse().status == 503
        assert daemon.process.wait(60) == 1


def test_an_answer_gets_no_more_than_stop_seconds(tmp_path, capitals_model):
    with Daemon(tmp_path, capitals_model, stop_seconds=0) as daemon:
        stream = HeldStream(daemon, "Hi", daemon.say("Hi", max_tokens=300), max_tokens=300)
        daemon.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            stream.read_to_end()
        with contextlib.suppress(psutil.NoSuchProcess):
            thaw(stream.verifier)
