"""The front end's routes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from aiohttp import web

from sdcpd.api.access import Access
from sdcpd.api.answers import ServedModel
from sdcpd.api.errors import ApiError
from sdcpd.api.openai_replies import Reply
from sdcpd.api.openai_requests import SamplingFields, parse_chat, parse_completion, read_json

MAX_BODY_BYTES = 8 << 20
BODY_TIMEOUT_S = 120

log = logging.getLogger(__name__)


class Backend(Protocol):
    """What the daemon shows to the front end."""

    model_name: str
    served: ServedModel | None  # None while loading

    def health(self) -> str: ...
    def status(self) -> dict[str, Any]: ...
    def metrics(self) -> bytes: ...


class FrontEnd:
    def __init__(self, backend: Backend, access: Access) -> None:
        self._backend, self._access = backend, access
        self._started = int(time.time())

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard])
        application.add_routes(
            [
                web.post("/v1/chat/completions", self._complete),
                web.post("/v1/completions", self._complete),
                web.post("/v1/generations/{id}/sampling", self._change_sampling),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._models),
                web.get("/health", self._health),
                web.get("/status", self._status),
                web.get("/metrics", self._metrics),
            ]
        )
        return application

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            if request.path != "/health":
                self._access.check_sender(request)
                self._access.scope_of(request)
            return await handler(request)
        except ApiError as refusal:
            error = refusal
        except web.HTTPRequestEntityTooLarge:
            error = ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)
        except web.HTTPClientError as refusal:
            error = ApiError(
                f"{refusal.reason}: {request.method} {request.path}", status=refusal.status
            )
        except ConnectionError:
            error = ApiError("The connection was lost.")
        except Exception:
            log.exception("A request failed")
            error = ApiError("Internal error. See the server's log.", status=500)
        headers = {"Retry-After": "2"} if error.status in (429, 503) else None
        return web.json_response(error.body(), status=error.status, headers=headers)

    def _served(self) -> ServedModel:
        if self._backend.served is None:
            raise ApiError("The model is still loading.", status=503)
        return self._backend.served

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        is_chat = "chat" in request.path
        parsed = (parse_chat if is_chat else parse_completion)(await _read_body(request))
        async with self._served().answer(parsed.request, self._access.scope_of(request)) as answer:
            reply = Reply(answer, self._backend.model_name, is_chat)
            if parsed.streams:
                return await reply.stream(request, parsed.streams_usage)
            return await reply.whole()

    async def _change_sampling(self, request: web.Request) -> web.Response:
        fields, _ = read_json(await _read_body(request), SamplingFields)
        answer_id = request.match_info["id"].rpartition("-")[2]
        scope = self._access.scope_of(request)
        profile = await self._served().change_sampling(answer_id, scope, fields.profile())
        temperature, top_p = (
            1.0 if milli is None else milli / 1000
            for milli in (profile.temperature_milli, profile.top_p_milli)
        )
        return web.json_response(
            {"temperature": temperature, "top_p": top_p, "top_k": profile.top_k or 0}
        )

    async def _models(self, request: web.Request) -> web.Response:
        name = self._backend.model_name
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "sdcpd"}
        is_list = "name" not in request.match_info
        return web.json_response({"object": "list", "data": [model]} if is_list else model)

    async def _health(self, request: web.Request) -> web.Response:
        health = self._backend.health()
        return web.json_response({"status": health}, status=200 if health == "ok" else 503)

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(self._backend.status())

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._backend.metrics(), headers=headers)


async def _read_body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return await request.read()
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {BODY_TIMEOUT_S} s.", status=408) from None
    except web.RequestPayloadError:
        raise ApiError("The body's encoding cannot be read.") from None
