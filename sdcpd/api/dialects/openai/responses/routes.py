"""The routes under /v1/responses."""

import asyncio
import json
from collections.abc import AsyncIterator, Container
from functools import partial

from aiohttp import web

from sdcpd.api.access import Access
from sdcpd.api.backend import Backend
from sdcpd.api.body_reader import MAX_BODY_WITH_IMAGES_BYTES, BodyReader
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api.dialects.openai.responses.journal import Journal
from sdcpd.api.dialects.openai.responses.keeper import ResponseKeeper
from sdcpd.api.dialects.openai.responses.progress import UNFINISHED
from sdcpd.api.dialects.openai.responses.references import (
    References,
    StoredTurn,
    page_of_input,
    written_out,
)
from sdcpd.api.request_log import describe_request
from sdcpd.api.streams import EVENTS, Stream
from sdcpd.api_errors import ApiError, unsupported
from sdcpd.prompting.request import Json
from sdcpd.response_store.file_format import Contents, Kind
from sdcpd.response_store.folder import Key

DEFAULT_PAGE_ITEMS = 20
MAX_PAGE_ITEMS = 100
_WHY_MISSING = (
    "It may have expired, been deleted, been made with `store` false, or belong to another key."
)


class ResponseRoutes:
    def __init__(
        self, keeper: ResponseKeeper, backend: Backend, access: Access, bodies: BodyReader
    ) -> None:
        self._keeper = keeper
        self._backend = backend
        self._access = access
        self._bodies = bodies

    def routes(self, base: str) -> list[web.RouteDef]:
        one = base + "responses/{id}"
        return [
            web.post(base + "responses", self._create),
            web.post(base + "responses/compact", _refuse_compaction),
            web.get(one, self._retrieve, allow_head=False),
            web.delete(one, self._delete),
            web.post(one + "/cancel", self._cancel),
            web.get(one + "/input_items", self._list_input),
        ]

    def _owner(self, request: web.Request) -> str:
        return self._access.owner_of(request)

    def _key(self, request: web.Request) -> Key:
        return Key(self._owner(request), request.match_info["id"].removeprefix("resp_"))

    async def _found(self, key: Key, wanted: Container[Kind] = ()) -> Contents:
        if found := await self._keeper.find(key, wanted):
            return found
        raise _not_found(key)

    async def read(self, request: web.Request) -> tuple[ResponsesCall, bytes]:
        """Returns a request's call, and its body with the stored items that it needs."""
        data = await self._bodies.receive(request, takes_images=True)
        call = await self._bodies.parse(ResponsesCall, data, request)
        if call.references:
            data = await self._written_out(request, data, call.references)
            call = await self._bodies.parse(partial(ResponsesCall, is_whole=True), data, request)
        self._bodies.keep(request, len(data))
        return call, data

    async def _create(self, request: web.Request) -> web.StreamResponse:
        owner, scope = self._owner(request), self._access.scope_of(request)
        call, data = await self.read(request)
        if call.is_background:
            asker = describe_request(request)
            journal = await self._keeper.start(owner, scope, data, call, asker)
            if call.is_streamed:
                return await _stream(request, _following(journal, 0))
            return web.json_response(journal.events[0]["response"])
        if self._keeper.stores(call):
            call.storing = partial(self._keeper.storing, owner, data)
        del data  # Unless it is to be stored, a large body need not wait for the answer.
        return await call.run(request, self._backend, scope)

    async def _written_out(
        self, request: web.Request, data: bytes, references: References
    ) -> bytes:
        """Returns a body with the stored items that it needs. Raises ApiError."""
        owner, num_read = self._owner(request), 0

        def count(*bodies: bytes) -> None:
            nonlocal num_read
            num_read += sum(map(len, bodies))
            if num_read > MAX_BODY_WITH_IMAGES_BYTES:
                limit = f"{MAX_BODY_WITH_IMAGES_BYTES >> 20} MiB"
                message = f"The body and what it refers to are larger than {limit}."
                raise ApiError(message, status=413)
            self._bodies.keep(request, num_read)

        count(data)
        previous = await self._previous(owner, references.previous) if references.previous else None
        count(*previous or ())
        turns: dict[str, StoredTurn] = {}
        with_input = {id for id, is_input in references.items if is_input}
        for id in dict.fromkeys(id for id, _ in references.items):
            key = Key(owner, id)
            if found := await self._keeper.find(key, [Kind.REQUEST] if id in with_input else ()):
                turns[id] = StoredTurn(found.request, found.response)
                count(*turns[id])
                # Such a client names all of its conversation's items in every turn.
                await self._keeper.renew(key)
        # One item may be named many times, and is written out as often.
        at_most = num_read + sum(sum(map(len, turns.get(id, ()))) for id, _ in references.items)
        return await self._bodies.compute(partial(written_out, data, previous, turns), at_most)

    async def _previous(self, owner: str, id: str) -> StoredTurn:
        found = await self._keeper.find(Key(owner, id.removeprefix("resp_")), [Kind.REQUEST])
        response = json.loads(found.response) if found else None
        if not (found and response and response["store"] and found.request):
            message = f"Previous response with id {id[:80]!r} not found. {_WHY_MISSING}"
            raise ApiError(message, "previous_response_id", code="previous_response_not_found")
        if response["status"] in UNFINISHED:
            message = "The previous response has not ended. Wait for it, or cancel it."
            raise ApiError(message, "previous_response_id", code="previous_response_unfinished")
        return StoredTurn(found.request, found.response)

    async def _retrieve(self, request: web.Request) -> web.StreamResponse:
        key = self._key(request)
        if request.query.get("stream", "").lower() not in ("true", "1"):
            return _json((await self._found(key)).response)
        start = _number(request, "starting_after", -1, lowest=-1, highest=1 << 32) + 1
        if journal := self._keeper.journal_of(key):
            return await _stream(request, _following(journal, start))
        events = (await self._found(key, [Kind.EVENT])).events
        if not events:
            raise _needs_background("streamed again")
        return await _stream(request, _replayed(events, start))

    async def _cancel(self, request: web.Request) -> web.Response:
        key = self._key(request)
        await self._keeper.cancel(key)
        response = (await self._found(key)).response
        if not json.loads(response)["background"]:
            raise _needs_background("cancelled")
        return _json(response)

    async def _delete(self, request: web.Request) -> web.Response:
        key = self._key(request)
        if not await self._keeper.delete(key):
            raise _not_found(key)
        return web.json_response({"id": f"resp_{key.id}", "object": "response", "deleted": True})

    async def _list_input(self, request: web.Request) -> web.Response:
        key = self._key(request)
        limit = _number(request, "limit", DEFAULT_PAGE_ITEMS, lowest=1, highest=MAX_PAGE_ITEMS)
        if (order := request.query.get("order", "desc")) not in ("asc", "desc"):
            raise ApiError("`order` must be asc or desc.", "order")
        if not (data := (await self._found(key, [Kind.REQUEST])).request):
            raise _not_found(key)
        self._bodies.keep(request, len(data))
        after = request.query.get("after", "")
        page = partial(page_of_input, key.id, data, after, limit, order == "asc")
        return _json(await self._bodies.compute(page, len(data)))


async def _following(journal: Journal, start: int) -> AsyncIterator[Json]:
    async for event in journal.following(start):
        yield event
    if not journal.progress.has_ended:
        # An orderly end would pass for a whole answer. A broken stream makes a client ask again.
        raise ConnectionError("the daemon is stopping")
    for event in _last_if_skipped(journal.events, start):
        yield event


async def _replayed(events: list[Json], start: int) -> AsyncIterator[Json]:
    for event in events[start:] or _last_if_skipped(events, start):
        yield event


def _last_if_skipped(events: list[Json], start: int) -> list[Json]:
    """Gives the last event to a client that is ahead of the end, and would ask again for ever.

    It has had events that the disk then lost, of a response that could not go on.
    """
    return events[-1:] if start > len(events) else []


async def _refuse_compaction(request: web.Request) -> web.Response:
    raise unsupported("Compacting a conversation on the server", None)


async def _stream(request: web.Request, events: AsyncIterator[Json]) -> web.StreamResponse:
    stream = Stream(EVENTS)
    # An event that broke a silence would take a number, so here comments do.
    async with stream.opened(request, ApiError.body):
        async for event in events:
            await stream.send(event)
            await asyncio.sleep(0)  # a write to a quick reader does not yield by itself
    return stream.response


def _number(request: web.Request, name: str, default: int, lowest: int, highest: int) -> int:
    try:
        if lowest <= (number := int(request.query.get(name, default))) <= highest:
            return number
    except ValueError:
        pass
    raise ApiError(f"`{name}` must be a whole number from {lowest} to {highest}.", name)


def _not_found(key: Key) -> ApiError:
    message = f"Response with id {'resp_' + key.id[:80]!r} not found. {_WHY_MISSING}"
    return ApiError(message, status=404)


def _needs_background(what: str) -> ApiError:
    return ApiError(f"Only a response that was made with `background` can be {what}.")


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json", charset="utf-8")
