"""Lets the routers of several loaded models share one port."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus

from sdcpd.protocol.problems import Code, Problem
from sdcpd.transport.exchange import Handler, Request, Response
from sdcpd.transport.identity import Identity

# How a router turns down a stranger that has another model, or asks for another vocabulary.
_NOT_FOR_THIS_MODEL = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)


@dataclass(frozen=True, eq=False)
class _Router:
    routes: Handler
    knows: Callable[[str], bool]


class Dispatcher:
    """Gives each call to the router whose worker makes it, which the certificate's URI tells.

    A caller that no router knows is tried with each, from the model that was loaded first. So a
    role on another host needs only one address, and joins the first model that it fits.
    """

    def __init__(self) -> None:
        self._routers: list[_Router] = []

    @contextlib.contextmanager
    def serving(self, routes: Handler, knows: Callable[[str], bool]) -> Iterator[None]:
        router = _Router(routes, knows)
        self._routers.append(router)
        try:
            yield
        finally:
            self._routers.remove(router)

    async def __call__(self, caller: Identity, request: Request) -> Response:
        own = [router for router in self._routers if router.knows(caller.uri)]
        refusals = []
        for router in own[:1] or list(self._routers):
            response = await router.routes(caller, request)
            if response.status not in _NOT_FOR_THIS_MODEL:
                return response
            refusals.append(response)
        if refusals:
            return refusals[0]
        return Response.refusing(Problem(Code.UNAVAILABLE, "no model is loaded"))
