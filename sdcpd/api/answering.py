"""Takes a call of any API from its model's loading to its reply."""

import contextlib

from aiohttp import web

from sdcpd.api.backend import Backend
from sdcpd.api.dialects.common.call import ApiCall


async def answer(
    call: ApiCall, request: web.Request, backend: Backend, scope: bytes
) -> web.StreamResponse:
    call.log_dropped()
    async with contextlib.AsyncExitStack() as stack:
        with call.early_stream().waiting(request) if call.is_streamed else contextlib.nullcontext():
            served = await stack.enter_async_context(backend.use(call.model, call.keep_s))
            answers = await stack.enter_async_context(served.answers(call.requests, scope))
        return await call.reply(request, answers, served.name)
