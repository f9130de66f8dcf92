"""A background response's client, which reads on wherever its connection breaks."""

import contextlib
import json
import re

import httpx2
import openai

from tests.support.daemon import wait_for

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# These tell how an answer was made, and are no part of it.
INCIDENTAL = ("created_at", "completed_at", "timings", "input_tokens_details")


def read_on(client, id, events):
    """Adds to `events` those that follow them, until the last one or until the stream breaks."""
    after = {"starting_after": events[-1].sequence_number} if events else {}
    with contextlib.suppress(openai.APIConnectionError, httpx2.TransportError):
        for event in client.responses.retrieve(id, stream=True, **after):
            events.append(event)
    return events


def all_events(client, id):
    events = read_on(client, id, [])
    assert events[-1].type in LAST_EVENTS
    return events


def comparable(events):
    """Returns the events without what differs between any two responses to one request."""

    def essential(members):
        return {name: value for name, value in members.items() if name not in INCIDENTAL}

    text = json.dumps([event.to_dict() for event in events])
    # Ids are numbered in the order in which they appear, so one that changes still shows.
    numbers = {}
    text = re.sub(
        "(?<=_)[0-9a-f]{24}", lambda id: str(numbers.setdefault(id[0], len(numbers))), text
    )
    return json.loads(text, object_hook=essential)


def text_in(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def file_of(daemon, id):
    """Returns a stored response's file, or None."""
    return next((daemon.state / "responses.v1").glob(f"*-{id.removeprefix('resp_')}*"), None)


def until_written(daemon, id, num_bytes):
    """Waits until an unfinished response's file has this size. Each event takes about 200 bytes."""
    path = file_of(daemon, id)
    wait_for(lambda: path.stat().st_size >= num_bytes, pause_s=0.002)


def kill(daemon):
    daemon.process.kill()
    daemon.process.wait()


def restart(daemon):
    """Starts a daemon again that has ended, on the same port and folder."""
    daemon.__enter__()
