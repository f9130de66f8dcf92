"""Background responses through the deaths, stops and changes of a real daemon."""

import os
import random
import shutil
import string
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.background import (
    LAST_EVENTS,
    all_events,
    comparable,
    file_of,
    kill,
    read_on,
    restart,
    text_in,
    until_written,
)
from tests.support.daemon import BY_LOOKUP, Daemon, DaemonOfModels, wait_for
from tests.support.held_stream import freeze, processes
from tests.support.templates import FAMILIES, GEMMA
from tests.support.tiny_gguf import write_gguf

LONG = {"model": "local", "input": "Go on.", "max_output_tokens": 1900, "background": True}
NOTE = {"type": "string", "minLength": 900, "maxLength": 900}
# Reasoning and then a call, sampled, under a grammar and with drafts.
THINKS_AND_CALLS = LONG | {
    "temperature": 1,
    "tools": [
        {
            "type": "function",
            "name": "note",
            "parameters": {"type": "object", "properties": {"text": NOTE}, "required": ["text"]},
        }
    ],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "extra_body": {"seed": 7, "reasoning_budget": 400, **BY_LOOKUP},
}
SETTINGS = {"context": 2048, "sessions": 2}


def write_thinker(path):
    return write_gguf(path, alphabet=string.ascii_uppercase, **FAMILIES["hermes"])


def under_way(daemon, **changes):
    """Starts a long response, and returns its id once it has some text."""
    id = daemon.client.responses.create(**LONG | {"temperature": 0} | changes).id
    until_written(daemon, id, 10_000)
    return id


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILL_SEEDS", "1"))))
def test_openais_client_gets_the_undisturbed_events_through_three_kills(tmp_path, seed):
    with Daemon(tmp_path, write_thinker(tmp_path / "thinker.gguf"), **SETTINGS) as daemon:
        client = daemon.client
        undisturbed = list(client.responses.create(**THINKS_AND_CALLS, stream=True))
        final = undisturbed[-1].response
        assert [item.type for item in final.output] == ["reasoning", "function_call"]
        size, randomness = file_of(daemon, final.id).stat().st_size, random.Random(seed)

        with client.responses.create(**THINKS_AND_CALLS, stream=True) as stream:
            events = [next(stream)]
        id = events[0].response.id
        with ThreadPoolExecutor(1) as reader:
            for _ in range(3):
                reading = reader.submit(read_on, client, id, events)
                more = randomness.randrange(2000, size // 5)
                until_written(daemon, id, file_of(daemon, id).stat().st_size + more)
                kill(daemon)
                assert reading.result()[-1].type not in LAST_EVENTS
                restart(daemon)
        read_on(client, id, events)

        assert comparable(events) == comparable(undisturbed)
        assert events == all_events(client, id)
        assert events[-1].response.timings["failovers"] == 3


def test_a_stop_hands_over_running_and_queued_responses(tmp_path, capitals_model):
    settings = SETTINGS | {"sessions": 1, "stop_seconds": 600}
    with Daemon(tmp_path, capitals_model, "none", **settings) as daemon:
        create = daemon.client.responses.create
        expected = create(**LONG | {"background": False, "temperature": 0}).output_text
        running, queued = under_way(daemon), create(**LONG, temperature=0).id
        daemon.stop()
        assert daemon.process.returncode == 0
        assert file_of(daemon, running).suffix == file_of(daemon, queued).suffix == ".unfinished"
        restart(daemon)
        for id in (running, queued):
            assert text_in(all_events(daemon.client, id)) == expected


def test_an_answer_with_no_seed_is_made_again_if_its_log_is_lost(tmp_path, capitals_model):
    with Daemon(tmp_path, capitals_model, "none", **SETTINGS) as daemon:
        id = under_way(daemon, temperature=1)
        kill(daemon)
        # As a loss of power can leave them.
        shutil.rmtree(daemon.state / "commit-logs")
        os.truncate(path := file_of(daemon, id), path.stat().st_size - 7)
        restart(daemon)
        events = all_events(daemon.client, id)
        assert events[-1].response.incomplete_details.reason == "max_output_tokens"
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert text_in(events) == events[-1].response.output_text


def test_what_cannot_go_on_fails_with_its_reason_and_its_text(tmp_path, capitals_model):
    names = ("kept", "changed", "gone", "reworded")
    models = {name: (shutil.copy(capitals_model, tmp_path / f"{name}.gguf"), {}) for name in names}
    models["reworded"] = write_thinker(tmp_path / "reworded.gguf"), {}
    models = {name: (path, {"context": 2048}) for name, (path, _) in models.items()}
    with DaemonOfModels(tmp_path, models, own_drafters="false", stop_seconds=0) as daemon:
        ids = {}
        for name in names:
            thinks = {"extra_body": {"think": True}} if name == "reworded" else {}
            ids[name] = under_way(daemon, model=name, **thinks)
            daemon.current = name
            freeze(*processes(daemon, "verifier"))
        kill(daemon)

        write_gguf(models["changed"][0], alphabet=string.ascii_uppercase, seed=1)
        # The first keeps its prompt whatever its settings now say. The other's is read as text.
        models["kept"][1]["system"] = "Be brief."
        (template := tmp_path / "plain.jinja").write_text(GEMMA)
        models["reworded"][1]["chat_template"] = template
        del models["gone"]
        DaemonOfModels(tmp_path, models)  # This writes the configuration.
        restart(daemon)

        events = {name: all_events(daemon.client, id) for name, id in ids.items()}
        whole = LONG | {"model": "kept", "background": False, "temperature": 0}
        expected = daemon.client.responses.create(**whole, instructions=None)
        assert events["kept"][-1].response.usage.output_tokens == 1900
        assert events["kept"][-1].response.usage.input_tokens < expected.usage.input_tokens
        for name, reason in ("changed", "changed"), ("gone", "gone"), ("reworded", "differently"):
            response = events[name][-1].response
            assert response.status == "failed" and reason in response.error.message
            (item,) = response.output
            deltas = "".join(getattr(event, "delta", "") for event in events[name])
            assert item.status == "incomplete" and item.content[0].text == deltas != ""
            assert daemon.client.responses.retrieve(response.id) == response


# Every process of the daemon imports this. `serve` then dies as it starts the marked request.
DEADLY = """
import os, sys
if "serve" in sys.argv or "serve" in sys.orig_argv:
    from sdcpd.api.answers.served_model import ServedModel

    start = ServedModel._start

    def deadly_start(self, request, *rest):
        if request.prompt.messages[-1].content == "Die.":
            os.kill(os.getpid(), 9)
        return start(self, request, *rest)

    ServedModel._start = deadly_start
"""


def test_only_the_request_that_kills_the_daemon_is_given_up(tmp_path, capitals_model, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(DEADLY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with Daemon(tmp_path, capitals_model, "none", **SETTINGS) as daemon:
        innocent = under_way(daemon)
        deadly = daemon.client.responses.create(**LONG | {"input": "Die."}).id
        assert daemon.process.wait(60) == -9
        assert daemon.launch().process.wait(60) == -9
        restart(daemon)
        assert "died 2 times" in all_events(daemon.client, deadly)[-1].response.error.message
        assert len(text_in(all_events(daemon.client, innocent))) == 1900


def test_damaged_files_cost_those_responses_and_no_start(tmp_path, capitals_model):
    with Daemon(tmp_path, capitals_model, "none", **SETTINGS) as daemon:
        responses = daemon.client.responses
        sound, cut = (responses.create(input="Hi", model="m", max_output_tokens=5) for _ in "ab")
        scribbled, unstored = under_way(daemon), responses.create(**LONG, store=False).id
        wait_for(lambda: responses.retrieve(unstored).output)
        kill(daemon)
        os.truncate(file_of(daemon, cut.id), 100)
        file_of(daemon, scribbled).write_bytes(random.Random(0).randbytes(5000))
        restart(daemon)
        assert responses.retrieve(sound.id) == sound
        for id in (cut.id, scribbled, unstored):
            with pytest.raises(openai.NotFoundError):
                responses.retrieve(id)
            assert file_of(daemon, id) is None
    assert daemon.log.read_text().count("was damaged") == 2
