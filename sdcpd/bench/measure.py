"""Sends each prompt to every server in turn and times the streams."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from sdcpd.bench.prompts import Prompt
from sdcpd.errors import UserError

SILENCE_LIMIT_S = 900
WARM_UP = Prompt("warm-up", "Count from one to five.")


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    # Added to every request, over the benchmark's own fields.
    extra: dict[str, Any] = field(default_factory=dict)
    api_key: str | None = None


@dataclass(frozen=True)
class Sample:
    server: str
    task: str
    text: str
    num_tokens: int
    # Those that came after the first chunk, and so were decoded during `decode_s`.
    num_timed_tokens: float
    num_rounds: int | None
    first_token_s: float
    decode_s: float


def describe_servers(
    urls: dict[str, str], extras: dict[str, str], keys: dict[str, str]
) -> list[Server]:
    """Each argument is by server name; `extras` holds JSON objects."""
    if unknown := (extras.keys() | keys.keys()) - urls.keys():
        raise UserError(f"No server is named {min(unknown)!r}; the names are {', '.join(urls)}.")
    servers = []
    for name, url in urls.items():
        try:
            extra = msgspec.json.decode(extras.get(name, "{}"), type=dict[str, Any])
        except ValueError as error:
            raise UserError(f"--extra for {name} is not a JSON object: {error}") from None
        servers.append(
            Server(name, url if "://" in url else f"http://{url}", extra, keys.get(name))
        )
    return servers


async def run_benchmark(
    servers: Sequence[Server], prompts: Sequence[Prompt], max_tokens: int, temperature: float
) -> list[Sample]:
    # Servers disagree on the defaults of these, and none may answer from a cached prompt.
    fields = {"temperature": temperature, "top_k": 0, "top_p": 1, "min_p": 0, "cache_prompt": False}
    samples = []
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=SILENCE_LIMIT_S)
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as http:
        models = {server.name: await _model_of(http, server) for server in servers}
        for index, prompt in enumerate(prompts):
            print(f"Prompt {index + 1} of {len(prompts)}", file=sys.stderr, flush=True)
            # The order rotates, so that a machine's drift falls on every server alike.
            for place in range(len(servers)):
                server = servers[(index + place) % len(servers)]
                own = fields | {"model": models[server.name]}
                # Every time: a server may have been paged out while the others ran.
                await _measure(http, server, WARM_UP, own | {"max_tokens": 4})
                samples.append(
                    await _measure(http, server, prompt, own | {"max_tokens": max_tokens})
                )
    return samples


def _request(http: aiohttp.ClientSession, server: Server, path: str, body: object = None) -> Any:
    url = f"{server.url.rstrip('/').removesuffix('/v1')}/v1/{path}"
    headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else None
    return http.request("POST" if body else "GET", url, json=body, headers=headers)


async def _check(server: Server, response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        reason = (await response.content.read(500)).decode(errors="replace")
        raise UserError(f"{server.name} answered {response.status}: {reason}")


async def _model_of(http: aiohttp.ClientSession, server: Server) -> str:
    try:
        async with _request(http, server, "models") as response:
            await _check(server, response)
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{server.name} lists no model at {server.url}: {error}") from None


async def _measure(
    http: aiohttp.ClientSession, server: Server, prompt: Prompt, fields: dict[str, Any]
) -> Sample:
    body = fields | {
        "messages": [{"role": "user", "content": prompt.text}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    arrivals: list[tuple[float, str]] = []
    totals: dict[str, Any] = {}
    started, finished = time.perf_counter(), None
    try:
        async with _request(http, server, "chat/completions", body | server.extra) as response:
            await _check(server, response)
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                now, event = time.perf_counter(), json.loads(line[5:])
                if "error" in event:
                    raise UserError(f"{server.name} failed in mid-stream: {event['error']}")
                totals |= (event.get("usage") or {}) | (event.get("timings") or {})
                for choice in event.get("choices") or []:
                    delta = choice.get("delta") or {}
                    if text := delta.get("content") or delta.get("reasoning_content"):
                        arrivals.append((now, text))
                    finished = now if choice.get("finish_reason") else finished
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise UserError(f"The stream from {server.name} broke: {error!r}") from None
    if finished is None or "completion_tokens" not in totals:
        raise UserError(f"The stream from {server.name} lacks a finish reason or its usage.")

    text = "".join(part for _, part in arrivals)
    first_at, first_part = arrivals[0] if arrivals else (finished, "")
    num_tokens = totals["completion_tokens"]
    # A chunk may hold several tokens, and no API says how many; its share of the text tells.
    in_first_chunk = max(1, num_tokens * len(first_part) / len(text)) if text else num_tokens
    return Sample(
        server.name,
        prompt.task,
        text,
        num_tokens,
        num_timed_tokens=num_tokens - in_first_chunk,
        # Each round commits one token that was not drafted.
        num_rounds=max(1, num_tokens - totals.get("draft_n_accepted", 0))
        if "predicted_n" in totals
        else None,
        first_token_s=first_at - started,
        decode_s=finished - first_at,
    )
