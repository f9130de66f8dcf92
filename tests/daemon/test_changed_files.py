"""A model's files change under a running daemon: the same text or a clear error, and no other."""

import json
import string

import openai
import psutil
import pytest

from tests.support.daemon import Daemon, wait_for
from tests.support.tiny_gguf import write_gguf

PROMPT = "Once upon a time"
LENGTH = 400
CHANGED = "was changed after it had been loaded"


def write_parts(folder, seed):
    folder.mkdir()
    write_gguf(folder / "m.gguf", alphabet=string.ascii_uppercase, seed=seed, tensors_per_part=30)
    return sorted(folder.iterdir())


def complete(daemon, prompt=PROMPT, max_tokens=LENGTH, stream=False, **extra):
    return daemon.client.completions.create(
        model="m",
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        stream=stream,
        extra_body={"speculative": False} | extra,
    )


def stream_across(daemon, change, pieces):
    """The verifier is frozen meanwhile, so that the change falls inside the answer."""
    verifier = psutil.Process(daemon.instances("verifier")[0]["pid"])
    stream = complete(daemon, stream=True)
    pieces.append(next(stream).choices[0].text)
    verifier.suspend()
    change()
    verifier.resume()
    for chunk in stream:
        pieces.append(chunk.choices[0].text)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """It serves a split file. Only the last part changes, which a check of the first would miss."""
    folder = tmp_path_factory.mktemp("changed")
    parts = write_parts(folder / "served", seed=0)
    with Daemon(folder, parts[0]) as running:
        running.part = parts[-1]
        running.original = parts[-1].read_bytes()
        running.other = write_parts(folder / "other", seed=1)[-1].read_bytes()
        assert len(parts) == 2 and len(running.other) == len(running.original)
        running.expected = complete(running, cache_prompt=False).choices[0].text
        yield running


def test_a_file_that_is_truncated_fails_clearly_until_it_is_back(daemon):
    def change():
        with daemon.part.open("r+b") as file:
            file.truncate(4096)

    pieces = []
    with pytest.raises(openai.APIError, match=CHANGED):
        stream_across(daemon, change, pieces)
    assert daemon.expected.startswith("".join(pieces))
    status = daemon.status()
    assert (daemon.health(), status["status"]) == (503, "failing") and CHANGED in status["problem"]
    with pytest.raises(openai.InternalServerError, match=CHANGED):
        complete(daemon, stream=True)

    daemon.part.write_bytes(daemon.original)
    daemon.wait_until_whole()
    assert (daemon.health(), daemon.status()["problem"]) == (200, None)
    # This prompt would load any KV that was saved of the broken answer.
    rest = complete(daemon, PROMPT + daemon.expected[:-50], max_tokens=50)
    assert rest.choices[0].text == daemon.expected[-50:]


def test_a_file_that_is_overwritten_ends_its_answers_and_gives_the_next_request_its_own(daemon):
    pieces = []
    with pytest.raises(openai.APIError):
        stream_across(daemon, lambda: daemon.part.write_bytes(daemon.other), pieces)
    assert daemon.expected.startswith("".join(pieces))
    assert not daemon.expected.startswith(complete(daemon, max_tokens=50).choices[0].text)
    daemon.part.write_bytes(daemon.original)
    assert daemon.expected.startswith(complete(daemon, max_tokens=50).choices[0].text)
    wait_for(lambda: len(daemon.status()["models"]) == 1)


def test_a_file_that_is_renamed_over_ends_its_answers_unchanged_and_may_then_be_deleted(daemon):
    def change():
        daemon.part.with_name("new").write_bytes(daemon.other)
        daemon.part.with_name("new").rename(daemon.part)

    failovers = daemon.status()["sessions"]["failovers"]
    pieces = []
    stream_across(daemon, change, pieces)
    assert "".join(pieces) == daemon.expected
    assert daemon.status()["sessions"]["failovers"] > failovers  # so the weights were loaded again
    other = complete(daemon, max_tokens=50).choices[0].text
    assert not daemon.expected.startswith(other)

    for part in daemon.part.parent.iterdir():
        part.unlink()
    assert complete(daemon, max_tokens=50).choices[0].text == other
    # A grammar makes each worker read the vocabulary, which none has needed so far.
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["A", "B"]}}}
    assert json.loads(daemon.say("Hi", max_tokens=20, response_format=shape)) in ("A", "B")
