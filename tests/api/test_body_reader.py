"""The limits on bodies, behind a real HTTP server and with the real parser's processes."""

import asyncio
import gzip
import hashlib
import io
import json
import random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from sdcpd.api import body_reader
from sdcpd.api.body_reader import MAX_BODY_BYTES, BodyReader
from sdcpd.api.dialects.openai.chat import ChatCompletion
from sdcpd.api_errors import ApiError
from sdcpd.processes.forking.call_memory import CallMemory
from sdcpd.prompting.images import images_in
from tests.support.pictures import data_url


@pytest.fixture
async def client():
    """Its server replies with the hashes of a chat's images, once `gate` is open."""
    reader = BodyReader(CallMemory(), ChatCompletion.__module__)
    gate, arrivals = asyncio.Event(), asyncio.Queue()
    gate.set()

    async def hashes(request):
        try:
            with reader.holding(request):
                call = await reader.read(request, ChatCompletion, takes_images=True)
                if "waits" in request.query:
                    arrivals.put_nowait(None)
                    await gate.wait()
        except ApiError as error:
            return web.json_response(str(error), status=error.status)
        images = images_in(call.requests[0])
        return web.json_response([hashlib.sha256(each.data).hexdigest() for each in images])

    application = web.Application()
    application.router.add_post("/", hashes)
    async with TestClient(TestServer(application)) as client:
        client.gate, client.arrivals = gate, arrivals
        yield client
    await reader.close()


def chat(text="Hi", files=()):
    images = [{"type": "image_url", "image_url": data_url(data)} for data in files]
    content = [{"type": "text", "text": text}, *images]
    return json.dumps({"messages": [{"role": "user", "content": content}]}).encode()


async def post(client, body, path="/", **options):
    async with client.post(path, data=io.BytesIO(body), **options) as response:
        return response.status, await response.json()


async def test_only_images_may_take_a_body_beyond_the_limit_for_text(client):
    rng = random.Random(0)
    files = [rng.randbytes(size) for size in (MAX_BODY_BYTES + 1, 10, 1 << 20, 70_000)]
    hashes = [hashlib.sha256(data).hexdigest() for data in files]
    assert await post(client, chat("a" * 1_000_000, files)) == (200, hashes)
    refusal = "The body holds more than 8 MiB besides its images."
    assert await post(client, chat("a" * MAX_BODY_BYTES, files[1:])) == (413, refusal)


async def test_the_limit_holds_for_a_body_that_is_compressed_too(client, monkeypatch):
    monkeypatch.setattr(body_reader, "MAX_BODY_WITH_IMAGES_BYTES", 2 << 20)
    body, refusal = chat(files=[bytes(2 << 20)]), (413, "The body is larger than 2 MiB.")
    assert await post(client, body) == refusal
    assert await post(client, gzip.compress(body), headers={"Content-Encoding": "gzip"}) == refusal


async def test_large_bodies_share_a_limit_until_their_requests_end(client, monkeypatch):
    monkeypatch.setattr(body_reader, "MAX_HELD_BYTES", 2 << 20)
    large = chat(files=[bytes(1 << 20)])
    client.gate.clear()
    first = asyncio.create_task(post(client, large, "/?waits"))
    await client.arrivals.get()
    assert (await post(client, large))[0] == 429
    assert (await post(client, chat("a" * (3 << 20))))[0] == 200
    client.gate.set()
    assert (await first)[0] == 200
    assert (await post(client, large))[0] == 200
