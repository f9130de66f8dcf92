"""Background responses through the deaths, stops and changes of a real daemon."""

import contextlib
import os
import random
import shutil
import signal
import string
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx2
import openai
import pytest

from sdcpd.response_store.file_format import Kind, read_contents, read_session
from sdcpd.router.generation import log_of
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
from tests.support.daemon import BY_LOOKUP, Daemon, DaemonOfModels, user_says, wait_for
from tests.support.held_stream import freeze, processes, thaw
from tests.support.pictures import data_url, plain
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


def ended(daemon, id):
    """Waits for a response's end, which is much quicker than reading its events."""
    wait_for(lambda: not file_of(daemon, id).suffix)
    return daemon.client.responses.retrieve(id)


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


def test_every_kind_of_stop_hands_over_running_and_queued_responses(tmp_path, seeing_model):
    image = {"type": "input_image", "image_url": data_url(plain())}
    asked = LONG | {"input": user_says([image]), "temperature": 0, "max_output_tokens": 1500}
    settings = SETTINGS | {"sessions": 1, "stop_seconds": 600}
    with Daemon(tmp_path, seeing_model, "none", **settings) as daemon:
        create = daemon.client.responses.create
        expected = create(**asked | {"background": False}).output_text
        verifiers = processes(daemon, "verifier")
        running = under_way(daemon, **asked)
        freeze(*verifiers)
        queued = create(**asked | {"max_output_tokens": 9}).id

        def is_excused():
            saved = read_contents(file_of(daemon, queued), {Kind.SESSION, Kind.DEATHS})
            return saved.session and saved.num_deaths == 0

        # A death would not count against one that only waits.
        wait_for(is_excused)
        thaw(*verifiers)

        def stop_by(*signals):
            for number in signals:
                daemon.process.send_signal(number)
            assert daemon.process.wait(60) == 0
            for id in (running, queued):
                saved = read_contents(file_of(daemon, id), {Kind.RESPONSE, Kind.DEATHS})
                assert (saved.response, saved.num_deaths) == (b"", 0)

        def go_on():
            size = file_of(daemon, running).stat().st_size
            daemon.launch()
            until_written(daemon, running, size + 2000)

        stop_by(signal.SIGTERM)
        wait_for(daemon.launch().health)  # The model is still loading.
        stop_by(signal.SIGTERM, signal.SIGINT)
        go_on()
        in_background = daemon.client.responses.retrieve(running, stream=True)
        in_foreground = create(**LONG | {"background": False}, stream=True)
        unstored = create(**LONG, store=False, stream=True)
        stop_by(signal.SIGINT)
        with pytest.raises((openai.APIConnectionError, httpx2.TransportError)):
            list(in_background)
        cut_off, lost = (list(stream)[-1].response for stream in (in_foreground, unstored))
        assert all("shutting down" in each.error.message for each in (cut_off, lost))
        restart(daemon)
        assert ended(daemon, cut_off.id) == cut_off and file_of(daemon, lost.id) is None
        whole = ended(daemon, running)
        assert whole.output_text == expected and ended(daemon, queued).output_text == expected[:9]
        assert whole.usage.input_tokens_details.cached_tokens >= whole.usage.input_tokens - 1

        short = {"model": "local", "max_output_tokens": 9, "temperature": 0}
        chained = create(**short, input="And?", previous_response_id=queued)
        written = [*asked["input"], *ended(daemon, queued).output, *user_says("And?")]
        same = create(**short, input=written)
        assert chained.output_text == same.output_text
        assert chained.usage.input_tokens == same.usage.input_tokens > whole.usage.input_tokens


def holds(daemon, log):
    return log in (daemon.state / "commit-logs" / "data.mdb").read_bytes()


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
        logs = [log_of(read_session(file_of(daemon, id))).key.encode() for id in ids.values()]
        assert all(holds(daemon, log) for log in logs)

        write_gguf(models["changed"][0], alphabet=string.ascii_uppercase, seed=1)
        # The first keeps its prompt whatever its settings now say. The other's is read as text.
        models["kept"][1]["system"] = "Be brief."
        (template := tmp_path / "plain.jinja").write_text(GEMMA)
        models["reworded"][1]["chat_template"] = template
        del models["gone"]
        DaemonOfModels(tmp_path, models)  # This writes the configuration.
        restart(daemon)

        usage = ended(daemon, ids.pop("kept")).usage
        anew = daemon.client.responses.input_tokens.count(model="kept", input=LONG["input"])
        assert usage.output_tokens == 1900 and usage.input_tokens < anew.input_tokens
        events = {name: all_events(daemon.client, id) for name, id in ids.items()}
        for name, reason in ("changed", "changed"), ("gone", "gone"), ("reworded", "differently"):
            response = events[name][-1].response
            assert response.status == "failed" and reason in response.error.message
            (item,) = response.output
            deltas = "".join(getattr(event, "delta", "") for event in events[name])
            assert item.status == "incomplete" and item.content[0].text == deltas != ""
            assert daemon.client.responses.retrieve(response.id) == response
    # One of them has ended with no session to end its log.
    assert not any(holds(daemon, log) for log in logs)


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


@pytest.fixture(scope="module")
def wreck(tmp_path_factory, capitals_model):
    """A daemon that a request has killed twice, and whose files the first death has damaged."""
    folder = tmp_path_factory.mktemp("wreck")
    (folder / "sitecustomize.py").write_text(DEADLY)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    settings = SETTINGS | {"sessions": 3, "PYTHONPATH": path}
    with Daemon(folder, capitals_model, "none", **settings) as daemon:
        create = daemon.client.responses.create
        sound, cut = (create(input="Hi", model="local", max_output_tokens=5) for _ in "ab")
        unstored = create(**LONG, store=False).id
        scribbled, innocent = under_way(daemon), under_way(daemon, temperature=1)
        with contextlib.suppress(openai.APIConnectionError):  # It may die before it has replied.
            create(**LONG | {"input": "Die."})
        assert daemon.process.wait(60) == -9
        files = file_of(daemon, innocent).parent.iterdir()
        deadly = next(path for path in files if b'"Die."' in path.read_bytes())

        # As a loss of power can leave them.
        shutil.rmtree(daemon.state / "commit-logs")
        os.truncate(file_of(daemon, innocent), file_of(daemon, innocent).stat().st_size - 7)
        os.truncate(file_of(daemon, cut.id), 100)
        file_of(daemon, scribbled).write_bytes(random.Random(0).randbytes(5000))
        assert daemon.launch().process.wait(60) == -9
        restart(daemon)
        yield SimpleNamespace(
            daemon=daemon,
            sound=sound,
            lost=(cut.id, scribbled, unstored),
            innocent=innocent,
            deadly=f"resp_{deadly.stem.partition('-')[2]}",
        )


def test_the_request_that_kills_the_daemon_is_given_up(wreck):
    assert "died 2 times" in ended(wreck.daemon, wreck.deadly).error.message


def test_an_innocent_answer_with_no_seed_is_made_again_though_its_log_is_lost(wreck):
    events = all_events(wreck.daemon.client, wreck.innocent)
    assert events[-1].response.usage.output_tokens == 1900
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert text_in(events) == events[-1].response.output_text


def test_damaged_files_cost_those_responses_and_no_start(wreck):
    responses = wreck.daemon.client.responses
    assert responses.retrieve(wreck.sound.id) == wreck.sound
    for id in wreck.lost:
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(id)
        assert file_of(wreck.daemon, id) is None
    assert wreck.daemon.log.read_text().count("was damaged") == 2
