"""Prompts that can be looked for in the bytes of a real daemon's files."""

import contextlib
import json
import random

import cbor2
import psutil

from tests.support.commit_logs import NextLog
from tests.support.daemon import wait_for


def secret(seed):
    return random.Random(seed).choices(range(30, 250), k=200)


def holders(daemon, prompt):
    """Names the top folder of each file that has the start of the prompt."""
    wanted = cbor2.dumps(prompt[:12])[1:]
    found = set()
    for path in daemon.state.rglob("*"):
        with contextlib.suppress(IsADirectoryError, FileNotFoundError):
            if wanted in path.read_bytes():
                found.add(path.relative_to(daemon.state).parts[0])
    return found


@contextlib.contextmanager
def held_answer(daemon, prompt, send=None):
    """Yields the stream of an answer that has begun, and its verifier, which is frozen."""
    verifier = psutil.Process(daemon.instances("verifier")[0]["pid"])
    request = {"prompt": prompt, "temperature": 0, "max_tokens": 400, "speculative": False}
    log = NextLog(daemon)
    stream = (send or daemon.send)("/v1/completions", request | {"stream": True})
    wait_for(log.records, pause_s=0.001)
    verifier.suspend()
    try:
        assert not any("x_end" in record for record in log.records())
        yield stream, verifier
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            verifier.resume()


def text_of(stream):
    with stream:
        chunks = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)
