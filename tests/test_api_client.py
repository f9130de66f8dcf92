"""The benchmark calls other people's servers, so the client must take any valid event stream."""

import asyncio
import json
import random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sdcpd.api_client import ApiClient, BrokenOff, NotUnderstood, Refused, Unreachable
from tests.support.daemon import free_port

FAILURE = json.dumps({"error": {"message": "out of memory"}})


async def chunks_of(pieces, status=200, content_type="text/event-stream", hangs_up=False):
    async def answer(request):
        response = web.StreamResponse(status=status, headers={"Content-Type": content_type})
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0)
        if hangs_up:
            request.transport.close()
        return response

    application = web.Application()
    application.router.add_post("/v1/chat/completions", answer)
    chunks = []
    async with TestServer(application) as server:
        await ApiClient(str(server.make_url("/v1/")), checks_certificate=False).chat(
            {}, chunks.append
        )
    return chunks


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
async def test_events_arrive_whole_however_they_are_spelled_and_cut(line_end, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    text = ': alive\n\ndata:{"a": "猫\u2028"}\n\nid: 2\ndata: {"b":\ndata: 2}\n\ndata: [DONE]\n\n'
    data = text.replace("\n", line_end).encode()
    cuts = sorted(random.Random(0).sample(range(1, len(data)), 40))
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert await chunks_of(pieces) == [{"a": "猫\u2028"}, {"b": 2}]


async def test_an_event_may_hold_a_whole_long_answer():
    event = {"text": "猫" * 250_000}
    assert await chunks_of([f"data: {json.dumps(event)}\n\n".encode()]) == [event]


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        (FAILURE, {"status": 503}, Refused, "^out of memory$"),
        (f"data: {{}}\n\ndata: {FAILURE}\n\n", {}, Refused, "^out of memory$"),
        ("<h1>\x1b[2JBad gateway", {"status": 502}, NotUnderstood, r"502: '<h1>\\x1b\[2JBad"),
        ("<h1>Welcome", {"content_type": "text/html"}, NotUnderstood, "text/html"),
        ("data: {\n\n", {}, NotUnderstood, "malformed"),
        ("data: {}\n\n", {"hangs_up": True}, BrokenOff, "broke"),
    ],
)
async def test_each_kind_of_failure_is_told_apart(text, options, error, message):
    with pytest.raises(error, match=message):
        await chunks_of([text.encode()], **options)


@pytest.mark.parametrize("url", ["http://127.0.0.1:{}", "http://127.0.0.1:x{}", "ftp://[::1]:{}"])
async def test_a_server_that_cannot_be_called_is_unreachable(url):
    with pytest.raises(Unreachable):
        await ApiClient(url.format(free_port()), checks_certificate=False).ask("GET", "/")
