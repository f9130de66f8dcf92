import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from sdcpd.api import streams
from sdcpd.api_errors import ApiError


@pytest.mark.parametrize(
    ("failure", "message"), [(ApiError("It broke."), "It broke."), (KeyError(), "Internal error")]
)
async def test_a_silent_stream_is_kept_alive_and_a_failure_is_an_event(
    monkeypatch, failure, message
):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.02)
    was_heard = asyncio.Event()

    async def handle(request):
        stream = streams.Stream(streams.EVENTS)
        async with stream.opened(request, ApiError.body):
            await was_heard.wait()
            raise failure
        return stream.response

    application = web.Application()
    application.router.add_get("/", handle)
    async with Client(Server(application)) as client:
        response = await client.get("/")
        assert await response.content.readline() == b": waiting\n"
        was_heard.set()
        assert f'data: {{"error": {{"message": "{message}' in await response.text()
