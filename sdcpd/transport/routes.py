"""Matches a request to its handler, after checking the caller's role and decoding the body."""

import logging
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote_plus

from msgspec import Struct

from sdcpd.protocol import codec
from sdcpd.protocol.problems import Code, Problem
from sdcpd.transport.exchange import OCTETS, Request, Response, to_body
from sdcpd.transport.identity import Identity, Role

log = logging.getLogger(__name__)


class Call(Struct, frozen=True):
    """What a handler learns of a request, apart from its body."""

    caller: Identity
    names: list[str]  # what stood for each `*` of the path
    query: str

    def number(self, parameter: str) -> int:
        """Returns a whole number from the query, or 0 if it is absent. Raises Problem."""
        text = "0"
        for pair in self.query.split("&"):
            name, _, value = pair.partition("=")
            if name == parameter and value:
                text = value if value.isdigit() else unquote_plus(value)
        if not (text.isascii() and text.isdigit() and len(text) <= 10):
            raise Problem(Code.MALFORMED, f"`{parameter}` must be a whole number")
        return int(text)


@dataclass(frozen=True)
class Route:
    """A method and a path, the roles that may use them, and their handler."""

    method: str
    path: str
    roles: Collection[Role]
    # Takes the Call, and the decoded body if there is one. Returns a message, bytes or None.
    handler: Callable[..., Awaitable[object]]
    body: type | None = None
    wrong_role: Code = Code.FORBIDDEN

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(re.escape(self.path).replace(r"\*", "([^/]*)"))

    def read_body(self, request: Request) -> list[Any]:
        if self.body is None:
            return []
        expected = OCTETS if self.body is bytes else codec.MEDIA_TYPE
        if request.media_type.partition(";")[0].strip().lower() != expected:
            raise Problem(Code.WRONG_MEDIA_TYPE, f"the body must be {expected}")
        return [request.body if self.body is bytes else codec.decode(request.body, self.body)]


@dataclass(frozen=True)
class Routes:
    """A Handler that answers from a table of routes, and turns any error into a refusal."""

    table: list[Route]

    async def __call__(self, caller: Identity, request: Request) -> Response:
        try:
            answer = await self._dispatch(caller, request)
        except Problem as problem:
            return Response.refusing(problem)
        except Exception:
            log.exception("%s %r failed", request.method, request.path[:200])
            return Response.refusing(Problem(Code.INTERNAL, "internal error; see the log"))
        return Response(204 if answer is None else 200, *to_body(answer))

    async def _dispatch(self, caller: Identity, request: Request) -> object:
        path, _, query = request.path.partition("?")
        refusal = Code.NOT_FOUND
        for route in self.table:
            match = route.pattern.fullmatch(path)
            if match is None:
                continue
            refusal = Code.WRONG_METHOD
            if route.method == request.method:
                if caller.role not in route.roles:
                    raise Problem(route.wrong_role, f"a {caller.role} may not use this resource")
                call = Call(caller, list(match.groups()), query)
                return await route.handler(call, *route.read_body(request))
        raise Problem(refusal, "there is no such resource, or it does not take this method")
