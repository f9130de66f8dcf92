"""Says in the log who asked which model for what. No key and no text of a request goes there."""

import contextlib
import logging
import time
from collections.abc import Iterator

from aiohttp import web

# Enough for a browser's User-Agent, which is the longest that clients send.
MAX_AGENT_LENGTH = 150
MAX_PATH_LENGTH = 100

log = logging.getLogger(__name__)


def describe_request(request: web.Request) -> str:
    """Names the route and the client, as in `POST '/api/chat' from 127.0.0.1 'curl/8.5.0'`."""
    # The path stays escaped and loses its query, which may hold a key.
    path = request.rel_url.raw_path[:MAX_PATH_LENGTH]
    agent = request.headers.get("User-Agent", "")[:MAX_AGENT_LENGTH]
    return f"{request.method} {path!a} from {request.remote} {agent!a}"


@contextlib.contextmanager
def logged_encoding(request: web.Request, model_name: str) -> Iterator[None]:
    """Writes the line for a request that an encoder answers within the block."""
    started = time.perf_counter()
    end = "unfinished"
    try:
        yield
        end = "done"
    finally:
        took_ms = 1000 * (time.perf_counter() - started)
        asker = describe_request(request)
        log.info("Encoding %s in %.0f ms; %s for %s", end, took_ms, model_name, asker)
