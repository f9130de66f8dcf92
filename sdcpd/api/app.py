"""The front end's routes."""

import logging
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from aiohttp import web

from sdcpd.api.access import Access
from sdcpd.api.backend import Backend, Library
from sdcpd.api.body_reader import BodyReader
from sdcpd.api.dialects.anthropic.messages import MessagesCall
from sdcpd.api.dialects.common.bodies import read_json
from sdcpd.api.dialects.common.call import ApiCall
from sdcpd.api.dialects.common.sampling import SamplingFields, temperature_and_top_p
from sdcpd.api.dialects.llama_server.completion import NativeCompletion, NativeInfill
from sdcpd.api.dialects.llama_server.embedding import NativeEmbedding
from sdcpd.api.dialects.llama_server.tokens import Detokenize, Tokenize
from sdcpd.api.dialects.ollama import routes as ollama
from sdcpd.api.dialects.ollama.generating import OllamaCall
from sdcpd.api.dialects.openai.chat import ChatCompletion
from sdcpd.api.dialects.openai.completions import TextCompletion
from sdcpd.api.dialects.openai.embeddings import EmbeddingsCall, RerankCall, RerankV2Call
from sdcpd.api.dialects.openai.responses.keeper import ResponseKeeper
from sdcpd.api.dialects.openai.responses.routes import ResponseRoutes
from sdcpd.api.model_routes import ModelRoutes
from sdcpd.api.page_files import PAGE_PATHS, page_routes
from sdcpd.api.request_log import describe_request, logged_encoding
from sdcpd.api.streams import EARLY_STREAM
from sdcpd.api_errors import ApiError, internal_error, unsupported
from sdcpd.prompting.images import images_in, with_images, without_faulty_images, without_images
from sdcpd.prompting.request import GenerationRequest, Json
from sdcpd.response_store.store import ResponseStore

# llama-server also answers without the /v1, so some clients' base URLs lack it. Anthropic's
# clients add one of their own to a base URL that may have it already.
BASES = ("/v1/", "/", "/v1/v1/")
# lm-eval names no model when it tokenises, and would score one model on another's token ids. It
# tokenises here only if it finds /tokenizer_info, so that exists only where the path names a model.
MODEL_BASE = "/model/{model:.+}/"
ADAPTERS: dict[str, type[ApiCall]] = {
    "chat/completions": ChatCompletion,
    "completions": TextCompletion,
    "messages": MessagesCall,
    "completion": NativeCompletion,
    "infill": NativeInfill,
}
HEALTH_PATHS = ("/health", "/v1/health")

log = logging.getLogger(__name__)


class FrontEnd:
    """The HTTP application that clients talk to.

    Every request gets an answer or an error in its API's shape, and a refusal is logged once.
    """

    def __init__(
        self,
        backend: Backend,
        library: Library,
        access: Access,
        reload: Callable[[], Awaitable[Json]],
        response_store: ResponseStore,
    ) -> None:
        self._reload_configuration = reload
        self._backend = backend
        self._library = library
        self._access = access
        self._bodies = BodyReader(backend.call_memory, parsers=__name__)
        self._model_routes = ModelRoutes(backend, library)
        self.responses = ResponseKeeper(response_store, backend, library, self._bodies)
        self._response_routes = ResponseRoutes(self.responses, backend, access, self._bodies)

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard])
        application.on_response_prepare.append(self._access.add_cors_headers)
        application.on_cleanup.append(lambda _: self._bodies.close())
        for base in BASES:
            application.add_routes(
                [
                    *(web.post(base + p, partial(self._generate, a)) for p, a in ADAPTERS.items()),
                    web.post(base + "messages/count_tokens", self._count_for_messages),
                    web.post(base + "responses/input_tokens", self._count_for_responses),
                    web.post(base + "apply-template", self._apply_template),
                    web.post(base + "tokenize", self._tokenize),
                    web.post(base + "detokenize", self._detokenize),
                    web.post(base + "embeddings", partial(self._embed, EmbeddingsCall)),
                    web.post(base + "embedding", partial(self._embed, NativeEmbedding)),
                    web.post(base + "{_:rerank|reranking}", partial(self._rerank, RerankCall)),
                    web.post(base + "{kind:audio|images}{rest:.*}", _not_served),
                    *self._model_routes.routes(base),
                    *self._response_routes.routes(base),
                ]
            )
        application.add_routes(
            [
                *ollama.OllamaRoutes(
                    self._backend, self._library, self._access, self._bodies
                ).routes(),
                web.get(MODEL_BASE + "tokenizer_info", self._tokenizer_info),
                web.post(MODEL_BASE + "tokenize", self._tokenize),
                web.post(MODEL_BASE + "detokenize", self._detokenize),
                web.post(MODEL_BASE + "v1/completions", partial(self._generate, TextCompletion)),
                web.post("/v2/rerank", partial(self._rerank, RerankV2Call)),
                web.post("/v1/generations/{id}/sampling", self._change_sampling),
                *(web.get(path, self._health) for path in HEALTH_PATHS),
                web.get("/status", self._status),
                web.get("/metrics", self._metrics),
                web.delete("/cache", self._clear_cache),
                web.post("/reload", self._reload),
                *page_routes(),
            ]
        )
        return application

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            if request.path not in HEALTH_PATHS:
                self._access.check_sender(request)
            if request.method == "OPTIONS":  # a browser's preflight, which never has the key
                return web.Response(status=204)
            if request.path not in HEALTH_PATHS and request.path not in PAGE_PATHS:
                self._access.scope_of(request)
            with self._bodies.holding(request):
                return await handler(request)
        except ApiError as refusal:
            error = refusal
        except web.HTTPClientError as refusal:
            error = _routing_error(request, refusal)
        except ConnectionError:
            error = ApiError("The connection was lost.")
        except Exception:
            log.exception("A request failed")
            error = internal_error()
        log.info("Refused %s with %d: %s", describe_request(request), error.status, error.summary)
        if EARLY_STREAM in request:
            return await request[EARLY_STREAM].fail(error)
        return web.json_response(
            _error_body(request.path, error),
            status=error.status,
            headers={"Retry-After": "2"} if error.status in (429, 503) else None,
        )

    async def _generate(self, adapter: type[ApiCall], request: web.Request) -> web.StreamResponse:
        call = await self._bodies.read(request, adapter, adapter.takes_images)
        call.model = _model_of(request, call.model)
        return await call.run(request, self._backend, self._access.scope_of(request))

    async def _embed(self, kind: type[EmbeddingsCall], request: web.Request) -> web.StreamResponse:
        call = await self._bodies.read(request, kind)
        async with self._backend.use_encoder(call.model, "embedding") as encoder:
            with logged_encoding(request, encoder.name):
                return await call.reply(request, encoder)

    async def _rerank(self, kind: type[RerankCall], request: web.Request) -> web.StreamResponse:
        call = await self._bodies.read(request, kind)
        async with self._backend.use_encoder(call.model, "reranker") as encoder:
            with logged_encoding(request, encoder.name):
                return await call.reply(request, encoder)

    async def _count_for_messages(self, request: web.Request) -> web.Response:
        call = await self._bodies.read(request, MessagesCall, takes_images=True)
        return web.json_response({"input_tokens": await self._count_tokens(request, call)})

    async def _count_for_responses(self, request: web.Request) -> web.Response:
        call, _ = await self._response_routes.read(request)
        count = await self._count_tokens(request, call)
        return web.json_response({"object": "response.input_tokens", "input_tokens": count})

    async def _count_tokens(self, request: web.Request, call: ApiCall) -> int:
        call.log_dropped()
        (counted,) = call.requests
        if await self._is_seen(counted, call.model):
            # Only its projector can tell how many tokens an image takes, so the model is loaded.
            async with self._backend.use(call.model) as served:
                return await served.count_tokens(counted, self._access.scope_of(request))
        async with self._backend.use_text(call.model) as preparer:
            return await preparer.count_tokens(without_images(counted))

    async def _apply_template(self, request: web.Request) -> web.Response:
        call = await self._bodies.read(request, ChatCompletion, takes_images=True)
        call.log_dropped()
        shown = call.requests[0]
        if await self._is_seen(shown, call.model):
            shown = with_images(without_faulty_images(shown), partial(replace, data=b""))
        else:
            shown = without_images(shown)
        async with self._backend.use_text(call.model) as preparer:
            return _json(await preparer.apply_template(shown))

    async def _is_seen(self, request: GenerationRequest, model: str | None) -> bool:
        """Says whether the request has images, and the model sees."""
        return bool(images_in(request) and (await self._library.listing(model or "", False)).sees)

    async def _tokenize(self, request: web.Request) -> web.Response:
        call = await self._bodies.read(request, Tokenize, takes_images=True)
        async with self._backend.use_text(_model_of(request, call.model)) as preparer:
            source = call.source
            if isinstance(source, GenerationRequest):
                source = without_images(source)
            return _json(await preparer.tokenize(source, call.with_pieces))

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await self._bodies.read(request, partial(read_json, kind=Detokenize))
        async with self._backend.use_text(_model_of(request, body.model)) as preparer:
            return _json(await preparer.detokenize(body.tokens))

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        async with self._backend.use_text(request.match_info["model"]) as preparer:
            return _json(await preparer.tokenizer_info())

    async def _change_sampling(self, request: web.Request) -> web.Response:
        fields = await self._bodies.read(request, partial(read_json, kind=SamplingFields))
        answer_id = request.match_info["id"].replace("_", "-").rpartition("-")[2]
        served = next((each for each in self._backend.served if each.is_answering(answer_id)), None)
        if served is None:
            raise ApiError("No running request has this id.", status=404)
        scope = self._access.scope_of(request)
        profile = await served.change_sampling(answer_id, scope, fields.profile())
        return web.json_response(temperature_and_top_p(profile) | {"top_k": profile.top_k or 0})

    async def _health(self, request: web.Request) -> web.Response:
        health = self._backend.health()
        return web.json_response({"status": health}, status=200 if health == "ok" else 503)

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(self._backend.status())

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._backend.metrics(), headers=headers)

    async def _reload(self, request: web.Request) -> web.Response:
        self._access.check_administrator(request)
        return web.json_response(await self._reload_configuration())

    async def _clear_cache(self, request: web.Request) -> web.Response:
        self._access.check_administrator(request)
        self.responses.forget_finished()
        await self._backend.clear_cache()
        return web.json_response({"status": "cleared"})


def _model_of(request: web.Request, in_body: str | None) -> str | None:
    """Returns the model that the path names, or else the body."""
    in_path = request.match_info.get("model")
    if in_path and in_body and in_body != in_path:
        message = f"The URL names the model {in_path[:200]!r}, and `model` names another."
        raise ApiError(message, "model")
    return in_path or in_body


async def _not_served(request: web.Request) -> web.Response:
    raise unsupported(f"sdcpd makes only text: {request.match_info['kind']}", None)


def _routing_error(request: web.Request, refusal: web.HTTPClientError) -> ApiError:
    message = f"{refusal.reason}: {request.method} {request.path}"
    if "//" in request.path:
        message += ". The path has a doubled slash: take the slash off the end of the base URL."
    return ApiError(message, status=refusal.status)


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json", charset="utf-8")


def _error_body(path: str, error: ApiError) -> Json:
    """Shapes an error for the API that `path` belongs to, since the request may have no route."""
    path = re.sub("//+", "/", path)
    if path.startswith(ollama.PREFIX):
        return OllamaCall.error_body(error)
    for route, adapter in ADAPTERS.items():
        if path.startswith(tuple(base + route for base in BASES)):
            return adapter.error_body(error)
    return error.body()
