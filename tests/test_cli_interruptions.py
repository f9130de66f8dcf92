"""What becomes of a chat's answer when its connection, its daemon or the chat itself ends."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import openai
import psutil
import pytest

from sdcpd.serve.state import DaemonAddress
from tests.support.daemon import COMMAND, Daemon, environment, is_gone, user_says, wait_for
from tests.support.held_stream import TURN_S, freeze, processes, thaw
from tests.support.terminal import Terminal

LENGTH = 600
FLAGS = ("--temperature", "0", "--max-tokens", str(LENGTH), "--quiet")
PROMPT = r"(?m:^)> "
BROKE = "The connection broke. Waiting up to 5 min for the daemon; Ctrl-C gives up."
BACK = "The daemon is back."


class Relay:
    """Stands between the command line and a daemon, which is published in `state`.

    Each of the `faults` strikes one stream in the middle of an event. It is "cut", "silence", or
    "outage", after which nothing passes while `is_out` stays true.
    """

    def __init__(self, daemon, state):
        self.state, self.faults, self.ids = state, [], []
        self.bytes_before_fault = 9000
        self.is_out = False
        self.passes_ids = threading.Event()
        self.passes_ids.set()
        self._port = daemon.port
        self.listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        (state / "running.json").write_text(json.dumps({"url": url, "key": ""}))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        request, reply, fault = b"", b"", None
        server = socket.create_connection(("127.0.0.1", self._port))
        with client, server, contextlib.suppress(OSError):
            while data := (sender := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if self.is_out:
                    return
                if sender is client:
                    request += data
                    if b"?stream=true" in data and self.faults:
                        fault = self.faults.pop(0)
                    server.sendall(data)
                elif fault and len(reply + data) > self.bytes_before_fault:
                    client.sendall(data[: self.bytes_before_fault - len(reply)])
                    self.is_out = fault == "outage"
                    if fault == "silence":
                        client.recv(1)
                    return
                else:
                    reply += data
                    if request.startswith(b"POST") and (id := re.search(rb"resp_\w+", data)):
                        self.ids.append(id[0].decode())
                        self.passes_ids.wait()
                    client.sendall(data)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, capitals_model):
    folder = tmp_path_factory.mktemp("interruptions")
    with Daemon(folder, capitals_model, models_dir=folder / "store") as running:
        yield running


@pytest.fixture(scope="module")
def expected(daemon):
    return daemon.say("One", max_tokens=LENGTH)


@pytest.fixture
def relay(daemon, tmp_path):
    opened = Relay(daemon, tmp_path)
    yield opened
    opened.listener.shutdown(socket.SHUT_RDWR)
    opened.listener.close()


def chat_command(state, *words, **limits):
    """The `limits` replace the command's own, so that no test has to sit them out."""
    code = f"from sdcpd.cli import background_answers as b, main; vars(b).update({limits}); main()"
    program = (sys.executable, "-P", "-c", code) if limits else COMMAND
    return [*program, "chat", "--state-dir", str(state), *FLAGS, *words]


def start(command, **settings):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        env=environment(settings),
        text=True,
        # Tests that a script starts in the background inherit its wish to ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    )


@contextlib.contextmanager
def held(verifier):
    """Freezes a verifier, and yields a function that runs it in short turns until text comes."""

    def until_text(output):
        def take_turn():
            thaw(verifier)
            time.sleep(TURN_S)
            freeze(verifier)
            return select.select([output], [], [], 5 * TURN_S)[0]

        wait_for(take_turn)

    freeze(verifier)
    try:
        yield until_text
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            thaw(verifier)


def held_at(daemon):
    daemon.wait_until_whole()
    return held(processes(daemon, "verifier")[0])


def begin(chat, question, until_text):
    """Types a question to a held daemon, and returns as much of the answer as shows at first."""
    chat.press(f"{question}\r")
    text = chat.read_until(f"{question}\n").partition("\n")[2]
    while not text:  # What shows may be only a code for the terminal.
        until_text(chat)
        text = re.sub("[^A-Z]", "", os.read(chat.fileno(), LENGTH).decode())
    return text


def is_deleted(daemon, id):
    return daemon.send(f"/v1/responses/{id}").status == 404


def kill(daemon):
    everyone = daemon.processes()
    for process in everyone:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    daemon.process.wait()
    wait_for(lambda: all(map(is_gone, everyone)))


def test_an_answer_goes_on_after_a_cut_and_a_silence_and_is_then_deleted(daemon, relay, expected):
    relay.faults = ["cut", "silence", "cut"]
    chat = start(chat_command(relay.state, "One", SILENCE_LIMIT_S=3))
    text, remarks = chat.communicate()
    assert (chat.returncode, text) == (0, expected + "\n")
    assert remarks.count(BROKE) == remarks.count(BACK) >= 3
    (id,) = relay.ids
    assert is_deleted(daemon, id)


def test_a_connection_that_never_brings_anything_is_given_up(daemon, relay):
    relay.faults, relay.bytes_before_fault = ["cut"] * 9, 300
    chat = start(chat_command(relay.state, "One", MAX_FRUITLESS_RETURNS=2))
    assert "broke 2 times with no progress" in chat.communicate()[1]
    assert chat.returncode == 1 and is_deleted(daemon, *relay.ids)


@pytest.mark.parametrize(
    ("ending", "status"), [("SIGINT", 0), ("SIGTERM", 143), ("SIGHUP", 129), ("pipe", 1)]
)
def test_a_chat_that_ends_takes_its_answer_along(daemon, relay, ending, status):
    with held_at(daemon) as until_text:
        chat = start(chat_command(relay.state, "One"))
        until_text(chat.stdout)
        assert not is_deleted(daemon, *relay.ids)
        if ending == "pipe":
            chat.stdout.close()
            until_text(chat.stderr)  # Its end makes this readable.
        else:
            chat.send_signal(getattr(signal, ending))
        assert (chat.wait(60), chat.stderr.read()) == (status, "")
        assert is_deleted(daemon, *relay.ids)


def test_ctrl_c_during_an_outage_takes_effect_after_it(daemon, relay):
    relay.faults = ["outage"]
    chat = start(chat_command(relay.state, "One"))
    assert chat.stderr.readline() + chat.stderr.readline() == f"\n{BROKE}\n"
    chat.send_signal(signal.SIGINT)
    assert "Waiting for the daemon to drop the answer" in chat.stderr.readline()
    assert not is_deleted(daemon, *relay.ids)
    relay.is_out = False
    assert chat.wait(60) == 0 and is_deleted(daemon, *relay.ids)


def test_an_answer_that_is_gone_after_an_outage_is_not_waited_for(daemon, relay):
    relay.faults = ["outage"]
    chat = start(chat_command(relay.state, "One"))
    wait_for(lambda: relay.is_out)
    daemon.send(f"/v1/responses/{relay.ids[0]}", method="DELETE")
    relay.is_out = False
    remarks = chat.communicate()[1]
    assert chat.returncode == 1 and "no longer has the answer" in remarks
    assert "could not be told" not in remarks


def test_an_answer_is_cancelled_even_if_its_id_was_still_on_the_way(daemon, relay):
    relay.passes_ids.clear()
    chat = start(chat_command(relay.state, "One"))
    wait_for(lambda: relay.ids)
    chat.terminate()
    assert "Waiting for the daemon to drop the answer" in chat.stderr.readline()
    chat.send_signal(signal.SIGHUP)
    relay.passes_ids.set()
    assert chat.wait(60) == 143 and is_deleted(daemon, *relay.ids)


def test_a_stopped_answer_stays_in_the_chat_and_a_closed_terminal_cancels(daemon, relay, expected):
    with Terminal(chat_command(relay.state), PROMPT) as chat:
        history = []
        for question, stop in (("One", "Ctrl-C"), ("Two", "cancel")):
            with held_at(daemon) as until_text:
                text = begin(chat, question, until_text)
                if stop == "Ctrl-C":
                    text += chat.interrupt().replace("^C", "")
                else:
                    daemon.send(f"/v1/responses/{relay.ids[-1]}/cancel", {})
                    text += chat.read_until(PROMPT)
                    assert "was cancelled at the daemon" in text
                wait_for(lambda: is_deleted(daemon, relay.ids[-1]))
            text = text.split("\n")[0]
            assert 0 < len(text) < LENGTH
            history += [*user_says(question), {"role": "assistant", "content": text}]
        assert chat.enter("Three") == [daemon.say(history + user_says("Three"), max_tokens=LENGTH)]
        with held_at(daemon):
            chat.press("Four\r")
            wait_for(lambda: len(relay.ids) == 4)
            chat.hang_up()
            chat.process.wait(60)
            assert is_deleted(daemon, relay.ids[-1])


def test_an_answer_goes_on_through_a_kill_and_a_stop_with_new_ports_and_keys(
    tmp_path, capitals_model, expected
):
    def next_daemon():
        settings = {"models_dir": tmp_path / "store", "api_keys": "others", "stop_seconds": 0}
        return stack.enter_context(Daemon(tmp_path, capitals_model, **settings))

    with contextlib.ExitStack() as stack:
        daemon = next_daemon()
        chat = stack.enter_context(Terminal(chat_command(daemon.state), PROMPT))
        history = []
        for question, end in (("One", kill), ("Two", lambda each: each.process.terminate())):
            old = DaemonAddress.read(daemon.state)
            with held_at(daemon) as until_text:
                screen = begin(chat, question, until_text)
                end(daemon)
                screen += chat.read_until(BROKE + "\n")
            daemon.process.wait(60)
            daemon = next_daemon()
            new = DaemonAddress.read(daemon.state)
            assert old.url != new.url and old.key != new.key
            before, *remarks, after, _ = (screen + chat.read_until(PROMPT)).split("\n")
            assert remarks == [BROKE, BACK] and before and after
            history += user_says(question)
            assert before + after == daemon.say(history, max_tokens=LENGTH)
            history.append({"role": "assistant", "content": before + after})
        assert history[1]["content"] == expected
        daemon.stop()
        assert "No sdcpd answers" in chat.enter("Three")[-1]


def test_a_chat_waits_out_a_stop_that_another_answer_prolongs(tmp_path, capitals_model, expected):
    settings = {"models_dir": tmp_path / "store", "stop_seconds": 3}
    with Daemon(tmp_path, capitals_model, **settings) as daemon:
        with held_at(daemon) as until_text:
            chat = start(chat_command(daemon.state, "One", MAX_FRUITLESS_RETURNS=2, RETRY_S=0.02))
            until_text(chat.stdout)
            other = daemon.chat("Two", stream=True)
            daemon.process.terminate()
            with pytest.raises(openai.APIError, match="shutting down"):
                list(other)
        daemon.process.wait(60)
    with Daemon(tmp_path, capitals_model, **settings):
        text, remarks = chat.communicate()
    assert remarks.split("\n") == ["", BROKE, BACK, ""] and text.strip() == expected


def test_a_chat_says_why_an_answer_cannot_go_on(tmp_path, capitals_model, tiny_model, expected):
    with Daemon(tmp_path, capitals_model, models_dir=tmp_path / "store") as daemon:
        chats = []
        with held_at(daemon) as until_text:
            for limits in ({}, {"RETURN_LIMIT_S": 1}):
                chats.append(start(chat_command(daemon.state, "One", **limits)))
                until_text(chats[-1].stdout)
            kill(daemon)
    patient, impatient = chats
    text, remarks = impatient.communicate()
    assert impatient.returncode == 1 and text.strip() and expected.startswith(text.strip())
    assert "did not come back within 1 s" in remarks and "could not be told to drop" in remarks
    with Daemon(tmp_path, tiny_model, models_dir=tmp_path / "store"):
        text, remarks = patient.communicate()
    assert patient.returncode == 1 and text.strip() and expected.startswith(text.strip())
    assert f"{BACK}\nError: capitals, which began this answer, is gone." in remarks


def test_the_daemon_that_run_started_leaves_no_answer_for_its_next_start(tmp_path, capitals_model):
    command = [*COMMAND, "run", capitals_model, "--state-dir", tmp_path / "state", *FLAGS, "-"]
    settings = {"models_dir": tmp_path / "store", "log_level": "info"}
    question, typing = os.pipe()
    with (tmp_path / "run.log").open("w") as log:
        run = subprocess.Popen(
            command, stdin=question, stdout=subprocess.PIPE, stderr=log, env=environment(settings)
        )
    own = Daemon(tmp_path, capitals_model, **settings)
    own.url = wait_for(lambda: DaemonAddress.read(own.state)).url
    wait_for(lambda: own.health() == 200)
    with held_at(own) as until_text:
        os.write(typing, b"One")
        os.close(typing)
        os.close(question)
        until_text(run.stdout)
        for process in psutil.Process(run.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    assert run.wait(60) == 1
    remarks = (tmp_path / "run.log").read_text()
    assert "started for this chat has ended" in remarks and "could not be told" not in remarks
    with Daemon(tmp_path, capitals_model, **settings) as later:
        later.say("Two", max_tokens=LENGTH)
    assert later.log.read_text().count("drafted accepted") == 1
