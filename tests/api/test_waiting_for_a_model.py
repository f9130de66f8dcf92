"""A stream is kept alive while its model loads, and real clients read what follows."""

import asyncio
import contextlib
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest
from aiohttp.test_utils import TestServer

from sdcpd.api import streams
from sdcpd.api.access import Access
from sdcpd.api.app import FrontEnd
from sdcpd.api_errors import ApiError
from sdcpd.processes.forking.call_memory import CallMemory
from tests.support.daemon import user_says


class SlowBackend:
    """Its model fails to load, but only once the client has seen its stream begin."""

    def __init__(self):
        self.has_begun = asyncio.Event()
        self.call_memory = CallMemory()

    async def resolve(self, name):
        return name

    @contextlib.asynccontextmanager
    async def use(self, name, keep_s):
        await self.has_begun.wait()
        raise ApiError("It could not be loaded.", status=422)
        yield


async def begin_chat(url):
    client = openai.AsyncOpenAI(base_url=f"{url}v1", api_key="none")
    return await client.chat.completions.create(model="m", messages=user_says("Hi"), stream=True)


async def begin_response(url):
    client = openai.AsyncOpenAI(base_url=f"{url}v1", api_key="none")
    return await client.responses.create(model="m", input="Hi", stream=True)


async def begin_message(url):
    client = anthropic.AsyncAnthropic(base_url=url, api_key="none")
    return await client.messages.create(
        model="m", messages=user_says("Hi"), max_tokens=5, stream=True
    )


async def begin_ollama_chat(url):
    stream = await ollama.AsyncClient(url).chat("m", user_says("Hi"), stream=True)
    assert (await anext(stream)).message.content == ""
    return stream


@pytest.mark.parametrize("begin", [begin_chat, begin_response, begin_message, begin_ollama_chat])
async def test_a_load_that_fails_after_the_stream_began_is_still_an_error(monkeypatch, begin):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.02)
    backend = SlowBackend()
    access = Access((), "secret", (), (), str.encode, str.encode)
    front_end = FrontEnd(backend, backend, access, None, SimpleNamespace(is_on=False))
    async with TestServer(front_end.application()) as server:
        stream = await begin(str(server.make_url("/")))
        backend.has_begun.set()
        errors = (openai.APIError, anthropic.APIError, ollama.ResponseError)
        with pytest.raises(errors, match="It could not be loaded"):
            async for _ in stream:
                pass
