import json
import os
import pty
import subprocess

import click

from sdcpd import __version__
from sdcpd.cli import main
from tests.support.daemon import COMMAND, sdcpd


def test_version_and_help():
    assert __version__ in sdcpd("--version").stdout
    commands = [*main.commands.values()]
    commands += [
        c for group in commands if isinstance(group, click.Group) for c in group.commands.values()
    ]
    assert [command.name for command in commands if not command.help] == []


def test_status_finds_the_daemon_by_its_state_folder(daemon, tmp_path):
    assert "verifier ready" in sdcpd("status", state_dir=daemon.state).stdout
    report = json.loads(sdcpd("status", "--json", "--state-dir", daemon.state).stdout)
    assert report["instances"][0]["pid"] == daemon.process.pid
    assert "No sdcpd is running" in sdcpd("status", state_dir=tmp_path, status=1).stderr


def test_chat_answers_once_or_keeps_a_conversation(daemon):
    flags = ("chat", "--state-dir", str(daemon.state), "--temperature", "0", "--max-tokens", "20")
    question = "What is the capital of France?"
    for done in (sdcpd(*flags, question), sdcpd(*flags, input=question)):
        assert done.stdout == daemon.say(question, max_tokens=20) + "\n"
        assert "drafted were accepted" in done.stderr

    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"My cat is called Biscuit.\nWhat is my cat called?\n\x04")
    done = subprocess.run(
        [*COMMAND, *flags], stdin=terminal, capture_output=True, text=True, check=True
    )
    os.close(keyboard)
    os.close(terminal)
    assert "Biscuit" in done.stdout.split("> ")[2]


def test_doctor_checks_the_machine_and_finds_drafters(daemon, model_360m, model_135m, tiny_model):
    def findings(*flags, status=0):
        done = sdcpd(
            "doctor",
            "--json",
            "--state-dir",
            daemon.state,
            "--model",
            model_360m,
            *flags,
            status=status,
        )
        return [(f["subject"], f["verdict"], f["detail"]) for f in json.loads(done.stdout)]

    found = findings("--draft", model_135m)
    subjects = {"cpu", "gpu", "shared memory", "certificates", "memory", "kernels", "drafter"}
    assert {subject for subject, _, _ in found} == subjects
    (configured,) = [detail for _, _, detail in found if "(configured)" in detail]
    assert 50 < int(configured.partition("guesses ")[2].partition("%")[0]) < 100
    assert ("drafter", "problem") in [
        f[:2] for f in findings("--quick", "--draft", tiny_model, status=1)
    ]
