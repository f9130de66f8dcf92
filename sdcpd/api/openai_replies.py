"""Writes an Answer as OpenAI's chat or text completion, whole or as a stream."""

import asyncio
import contextlib
import json
import time
from typing import Any

from aiohttp import web

from sdcpd.api.answers import Answer
from sdcpd.api.errors import ApiError

# Some clients and proxies give up on a stream that is silent during a long queue or prefill.
KEEP_ALIVE_S = 10


class Reply:
    def __init__(self, answer: Answer, model_name: str, is_chat: bool) -> None:
        self._answer, self._is_chat = answer, is_chat
        self._head = {
            "id": ("chatcmpl-" if is_chat else "cmpl-") + answer.id,
            "created": int(time.time()),
            "model": model_name,
        }

    async def whole(self) -> web.Response:
        text = "".join([part async for part in self._answer.text()])
        content = (
            {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        )
        body = self._body("chat.completion", content, self._answer.finish_reason)
        return web.json_response(body | {"usage": self._usage(), "timings": self._answer.timings()})

    async def stream(self, request: web.Request, with_usage: bool) -> web.StreamResponse:
        response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",
            }
        )
        await response.prepare(request)
        keep_alive = asyncio.create_task(_keep_alive(response))
        try:
            with contextlib.suppress(ConnectionError):  # the client has gone
                try:
                    await self._send_chunks(response, with_usage)
                except ApiError as error:
                    # A stream that merely ended would pass for a finished answer.
                    await _send(response, error.body())
        finally:
            keep_alive.cancel()
        return response

    async def _send_chunks(self, response: web.StreamResponse, with_usage: bool) -> None:
        role = {"role": "assistant"}
        async for text in self._answer.text():
            await _send(response, self._chunk(role | {"content": text}, None))
            role = {}
        last = self._chunk(role | {"content": ""} if role else {}, self._answer.finish_reason)
        if with_usage:
            await _send(response, last)
            last = last | {"choices": [], "usage": self._usage()}
        await _send(response, last | {"timings": self._answer.timings()})
        await response.write(b"data: [DONE]\n\n")

    def _chunk(self, delta: dict[str, str], finish_reason: str | None) -> dict[str, Any]:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return self._body("chat.completion.chunk", content, finish_reason)

    def _body(
        self, chat_kind: str, content: dict[str, Any], finish_reason: str | None
    ) -> dict[str, Any]:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        kind = chat_kind if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": [choice]}

    def _usage(self) -> dict[str, Any]:
        answer = self._answer
        return {
            "prompt_tokens": len(answer.job.prompt),
            "completion_tokens": answer.num_tokens,
            "total_tokens": len(answer.job.prompt) + answer.num_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.counts.cached},
        }


async def _send(response: web.StreamResponse, event: dict[str, Any]) -> None:
    # ASCII only: some clients would take a raw U+2028 for the end of the line.
    await response.write(f"data: {json.dumps(event)}\n\n".encode())


async def _keep_alive(response: web.StreamResponse) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            await response.write(b": waiting\n\n")
