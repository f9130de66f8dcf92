"""The HTTP client with which the command line and the benchmark call an OpenAI-style server."""

import base64
import contextlib
import json
import mimetypes
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2

from sdcpd.errors import UserError

CONNECT_LIMIT_S = 10
# A long prompt on a slow processor may take many minutes to its first token.
SILENCE_LIMIT_S = 900
# The last event of a response repeats its whole answer.
MAX_EVENT_BYTES = 64 << 20
MAX_QUOTED_CHARACTERS = 500

Json = dict[str, Any]


class Unreachable(UserError):
    """No response arrived."""


class BrokenOff(UserError):
    """A response began, and its connection was lost or fell silent."""


class Refused(UserError):
    """The server sent an error in OpenAI's or Ollama's form. The message is the server's own."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class NotUnderstood(UserError):
    """The response is not what an OpenAI-style server would send."""


class ApiClient:
    """Calls one server directly, never through a proxy, and raises only the errors above.

    Each call has a connection of its own. So every request of a benchmark pays the same, and the
    client holds nothing between calls that would have to be closed.
    """

    def __init__(
        self,
        url: str,
        key: str = "",
        checks_certificate: bool = True,
        silence_limit_s: float | None = SILENCE_LIMIT_S,
    ) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        headers = {b"Content-Type": b"application/json"}
        if key:
            headers[b"Authorization"] = f"Bearer {key}".encode(errors="surrogateescape")
        self._http = httpx2.AsyncClient(
            headers=headers,
            verify=ssl.create_default_context() if checks_certificate else False,
            trust_env=False,
            follow_redirects=True,
            timeout=httpx2.Timeout(silence_limit_s, connect=CONNECT_LIMIT_S),
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    async def ask(self, method: str, path: str, body: object = None) -> Any:
        """Sends a request, and returns the response's JSON."""
        async with self._response(method, path, body) as response:
            return json.loads(await response.aread())

    async def follow(self, path: str, body: Json, on_line: Callable[[Json], None]) -> None:
        """Posts to one of Ollama's routes, and hands over each line of its stream."""
        async with self._response("POST", path, body) as response:
            async for line in response.aiter_lines():
                if "error" in (event := json.loads(line)):
                    raise _refusal(line, response.status_code)
                on_line(event)

    async def chat(
        self, body: Json, on_chunk: Callable[[Json], None], path: str = "/v1/chat/completions"
    ) -> None:
        """Streams a completion, and hands over each of its chunks as soon as it arrives."""
        await self.follow_events("POST", path, body | {"stream": True}, on_chunk)

    async def follow_events(
        self, method: str, path: str, body: Json | None, on_event: Callable[[Json], None]
    ) -> None:
        """Sends a request, and hands over the JSON of each server-sent event."""
        async with self._response(method, path, body) as response:
            async for event in httpx2.EventSource(response, MAX_EVENT_BYTES):
                if event.data in ("", "[DONE]"):
                    continue
                chunk = event.json()
                if not isinstance(chunk, dict) or "error" in chunk:
                    raise _refusal(event.data, response.status_code)
                on_event(chunk)

    @contextlib.asynccontextmanager
    async def _response(
        self, method: str, path: str, body: object
    ) -> AsyncIterator[httpx2.Response]:
        content = None if body is None else json.dumps(body)
        try:
            request = self._http.build_request(method, self.url + path, content=content)
            response = await self._http.send(request, stream=True)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise Unreachable(str(error) or type(error).__name__) from None
        try:
            if not response.is_success:
                await response.aread()
                raise _refusal(response.text, response.status_code)
            yield response
        except (httpx2.SSEError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise NotUnderstood(f"the response is malformed: {error}") from None
        except httpx2.HTTPError as error:
            raise BrokenOff("The connection broke before the answer ended.") from error
        finally:
            await response.aclose()


def image_part(data: bytes, file_name: str) -> Json:
    """Returns an image's file as a part of a message's content."""
    media_type = mimetypes.guess_type(file_name)[0] or "application/octet-stream"
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _refusal(text: str, status: int) -> UserError:
    try:
        error = json.loads(text)["error"]
        return Refused(error if isinstance(error, str) else str(error["message"]), status)
    except (ValueError, LookupError, TypeError):
        return NotUnderstood(f"status {status}: {text[:MAX_QUOTED_CHARACTERS]!r}")
