"""Sends each prompt to every server in turn and times the streams."""

import asyncio
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp
import msgspec

from sdcpd.bench.prompts import Prompt, lengthened
from sdcpd.errors import UserError

SILENCE_LIMIT_S = 900
WARM_UP = Prompt("warm-up", "Count from one to five.")
# Servers disagree on the defaults of these, and none may answer from a cached prompt.
COMMON_FIELDS = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "cache_prompt": False}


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
    prompt_tokens: int = 0
    longest_pause_s: float = 0.0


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


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Prompt]
    max_tokens: int = 128
    temperature: float = 0.0
    num_clients: int = 1
    # Only the first so many prompts are sent; the others may still lengthen them.
    num_prompts: int | None = None
    # Each prompt is lengthened to about this many tokens.
    prompt_tokens: int = 0


def http_session() -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=SILENCE_LIMIT_S)
    return aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(force_close=True))


async def run_benchmark(servers: Sequence[Server], workload: Workload) -> list[Sample]:
    samples = []
    async with http_session() as http:
        models = {server.name: await _model_of(http, server) for server in servers}
        prompts = [
            await prompt_of_length(
                http, servers[0], workload.prompts, index, workload.prompt_tokens
            )
            for index in range(len(workload.prompts))[: workload.num_prompts]
        ]
        size = workload.num_clients
        groups = [prompts[start : start + size] for start in range(0, len(prompts), size)]
        for index, group in enumerate(groups):
            print(f"Step {index + 1} of {len(groups)}", file=sys.stderr, flush=True)
            # The order rotates, so that a machine's drift falls on every server alike.
            for place in range(len(servers)):
                server = servers[(index + place) % len(servers)]
                own = {"model": models[server.name], "temperature": workload.temperature}
                # Every time: a server may have been paged out while the others ran.
                await measure(http, server, WARM_UP, own | {"max_tokens": 1})
                own["max_tokens"] = workload.max_tokens
                each = await asyncio.gather(*(measure(http, server, p, own) for p in group))
                samples.append(each[0] if size == 1 else _together(each, f"{size} clients"))
    return samples


def _together(samples: Sequence[Sample], task: str) -> Sample:
    """Simultaneous requests as one, timed from their start: one's prefill delays the others."""
    num_tokens = sum(sample.num_tokens for sample in samples)
    return Sample(
        samples[0].server,
        task,
        "\n".join(sample.text for sample in samples),
        num_tokens,
        num_timed_tokens=num_tokens,
        num_rounds=sum(sample.num_rounds or 0 for sample in samples),
        first_token_s=sum(sample.first_token_s for sample in samples) / len(samples),
        decode_s=max(sample.first_token_s + sample.decode_s for sample in samples),
        prompt_tokens=sum(sample.prompt_tokens for sample in samples) // len(samples),
    )


async def prompt_of_length(
    http: aiohttp.ClientSession, server: Server, prompts: Sequence[Prompt], index: int, length: int
) -> Prompt:
    """Tokens are counted by the server's /tokenize, or failing that taken as four characters."""
    prompt, num_characters = prompts[index], 0
    for _ in range(6 if length else 0):
        async with _request(http, server, "/tokenize", {"content": prompt.text}) as response:
            is_counted = response.status == 200
            count = len((await response.json())["tokens"]) if is_counted else len(prompt.text) // 4
        num_characters += 3 * (length - count)
        prompt = (
            lengthened(prompts, index, num_characters) if num_characters > 0 else prompts[index]
        )
    return prompt


def _request(http: aiohttp.ClientSession, server: Server, path: str, body: object = None) -> Any:
    url = f"{server.url.rstrip('/').removesuffix('/v1')}{path}"
    headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else None
    return http.request("POST" if body else "GET", url, json=body, headers=headers)


async def _check(server: Server, response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        reason = (await response.content.read(500)).decode(errors="replace")
        raise UserError(f"{server.name} answered {response.status}: {reason}")


async def _model_of(http: aiohttp.ClientSession, server: Server) -> str:
    try:
        async with _request(http, server, "/v1/models") as response:
            await _check(server, response)
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{server.name} lists no model at {server.url}: {error}") from None


async def measure(
    http: aiohttp.ClientSession, server: Server, prompt: Prompt, fields: dict[str, Any]
) -> Sample:
    body = (
        COMMON_FIELDS
        | fields
        | {
            "messages": [{"role": "user", "content": prompt.text}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )
    arrivals: list[tuple[float, str]] = []
    totals: dict[str, Any] = {}
    started, finished = time.perf_counter(), None
    try:
        async with _request(http, server, "/v1/chat/completions", body | server.extra) as response:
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
        prompt_tokens=totals.get("prompt_tokens", 0),
        longest_pause_s=max((b - a for (a, _), (b, _) in pairwise(arrivals)), default=0.0),
    )
