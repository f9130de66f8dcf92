"""Sends each prompt to every server in turn and times the streams."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import msgspec

from sdcpd.api_client import ApiClient, Json, NotUnderstood, Refused
from sdcpd.bench.estimate import divide
from sdcpd.bench.prompts import Prompt, lengthened
from sdcpd.bench.turns import in_turn, paced
from sdcpd.errors import UserError

WARM_UP = Prompt("warm-up", "Count from one to five.")
# Servers disagree on the defaults of these, and none may answer from a cached prompt.
COMMON_FIELDS = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "cache_prompt": False}
# Each try corrects a prompt's length by its own characters to a token, which differ by language.
LENGTHENING_TRIES = 6
# For a server to save a shared context's KV, which would otherwise fall into another's turn.
SAVING_S = 3


@dataclass(frozen=True)
class Server:
    name: str
    api: ApiClient
    # Added to every request, over the benchmark's own fields.
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """One answer, with its times as the client saw them."""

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
    num_drafted: int = 0


def decode_rate(samples: Sequence[Sample]) -> float | None:
    """Returns tokens a second, or None if every answer came in one chunk."""
    return divide(sum(s.num_timed_tokens for s in samples), sum(s.decode_s for s in samples))


def describe_servers(
    urls: dict[str, str], extras: dict[str, str], keys: dict[str, str]
) -> list[Server]:
    """Makes Servers from options that are given by server name. `extras` holds JSON objects."""
    if unknown := (extras.keys() | keys.keys()) - urls.keys():
        raise UserError(f"No server is named {min(unknown)!r}; the names are {', '.join(urls)}.")
    servers = []
    for name, url in urls.items():
        try:
            extra = msgspec.json.decode(extras.get(name, "{}"), type=dict[str, Any])
        except ValueError as error:
            raise UserError(f"--extra for {name} is not a JSON object: {error}") from None
        api = ApiClient(url if "://" in url else f"http://{url}", keys.get(name, ""))
        servers.append(Server(name, api, extra))
    return servers


@dataclass(frozen=True)
class Workload:
    """What every server is asked."""

    prompts: Sequence[Prompt]
    max_tokens: int = 128
    temperature: float = 0.0
    num_clients: int = 1
    # Only the first so many prompts are sent; the others may still lengthen them.
    num_prompts: int | None = None
    # Each prompt is lengthened to about this many tokens.
    prompt_tokens: int = 0
    # About this many tokens stand before every prompt, and servers may cache them.
    shared_tokens: int = 0
    # No step begins that is likely to end later than this after the first began.
    limit_s: float | None = None

    @property
    def sent(self) -> Sequence[Prompt]:
        return self.prompts[: self.num_prompts]

    @property
    def fields(self) -> Json:
        return {"max_tokens": self.max_tokens, "temperature": self.temperature}


async def run_benchmark(servers: Sequence[Server], workload: Workload) -> list[Sample]:
    """Returns one sample for each step and server, in the order in which they were taken."""
    if workload.shared_tokens and len({server.api.url for server in servers}) < len(servers):
        raise UserError(
            "With --shared-tokens caches are on, so a server that is asked under two names "
            "would remember its answers. Name each server once."
        )
    servers = [await with_its_model(server) for server in servers]
    shared = await _shared_context(servers[0], workload)
    prompts = [
        await prompt_of_length(servers[0], workload.prompts, index, workload.prompt_tokens)
        for index in range(len(workload.sent))
    ]
    prompts = [Prompt(prompt.task, shared + prompt.text) for prompt in prompts]
    fields = workload.fields | {"cache_prompt": bool(shared)}
    for server in servers:
        await warm_up(server, shared)
    await asyncio.sleep(SAVING_S if shared else 0)
    size = workload.num_clients
    groups = [prompts[start : start + size] for start in range(0, len(prompts), size)]
    samples = []
    for index, group in paced(groups, workload.limit_s):
        for server in in_turn(servers, index):
            # A server may have been paged out while the others ran, so it is warmed up every time.
            await warm_up(server, shared)
            samples.append(await measure_clients(server, group, fields, size))
    return samples


async def measure_clients(
    server: Server, prompts: Sequence[Prompt], fields: Json, num_clients: int
) -> Sample:
    """Sends the prompts at once. Those of several clients are summed up as one sample."""
    each = await asyncio.gather(*(measure(server, prompt, fields) for prompt in prompts))
    return each[0] if num_clients == 1 else _together(each, f"{num_clients} clients")


async def warm_up(server: Server, shared: str = "") -> None:
    """Has a server touch all its weights, and put the shared context in its cache."""
    prompt = Prompt(WARM_UP.task, shared + WARM_UP.text)
    await measure(server, prompt, {"max_tokens": 1, "cache_prompt": True})


async def _shared_context(server: Server, workload: Workload) -> str:
    """Returns the text that goes before every prompt, made of those that are not sent if any."""
    others = workload.prompts[len(workload.sent) :] or workload.prompts
    whole = await prompt_of_length(server, [WARM_UP, *others], 0, workload.shared_tokens)
    return whole.text.removesuffix(WARM_UP.text)


def _together(samples: Sequence[Sample], task: str) -> Sample:
    """Sums simultaneous requests up as one sample.

    It is timed from their start and not from a first token, as one's prefill delays the others.
    """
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
    server: Server, prompts: Sequence[Prompt], index: int, num_tokens: int
) -> Prompt:
    """Returns prompt number `index`, lengthened to about so many tokens if it has fewer."""
    prompt = prompts[index]
    if num_tokens == 0:
        return prompt
    num_characters = 0
    for _ in range(LENGTHENING_TRIES):
        counted = max(1, await _count_tokens(server, prompt.text))
        num_characters += (num_tokens - counted) * len(prompt.text) // counted
        prompt = (
            lengthened(prompts, index, num_characters) if num_characters > 0 else prompts[index]
        )
    return prompt


async def _count_tokens(server: Server, text: str) -> int:
    try:
        return len((await server.api.ask("POST", "/tokenize", {"content": text}))["tokens"])
    except (Refused, NotUnderstood):
        return len(text) // 4  # an estimate, for a server that lacks this route


async def with_its_model(server: Server) -> Server:
    """Returns the server with requests that name its first model, unless they name another."""
    try:
        model = str((await server.api.ask("GET", "/v1/models"))["data"][0]["id"])
    except (UserError, LookupError, TypeError) as error:
        raise UserError(f"{server.name} lists no model at {server.api.url}: {error}") from None
    return replace(server, extra={"model": model} | server.extra)


class _Recording:
    """What one stream delivered, and when. Times are seconds since the request was made."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.texts: list[tuple[float, str]] = []
        self.finished_s: float | None = None
        # OpenAI's `usage` and llama-server's `timings`, whose names do not overlap.
        self.totals: Json = {}

    def add(self, chunk: Json) -> None:
        now_s = time.perf_counter() - self._started
        self.totals |= (chunk.get("usage") or {}) | (chunk.get("timings") or {})
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            if text := delta.get("content") or delta.get("reasoning_content"):
                self.texts.append((now_s, text))
            if choice.get("finish_reason"):
                self.finished_s = now_s


async def measure(server: Server, prompt: Prompt, fields: Json) -> Sample:
    return await measure_chat(
        server, prompt.task, [{"role": "user", "content": prompt.text}], fields
    )


async def measure_chat(server: Server, task: str, messages: Sequence[Json], fields: Json) -> Sample:
    request = {"messages": messages, "stream_options": {"include_usage": True}}
    stream = _Recording()
    try:
        await server.api.chat(COMMON_FIELDS | fields | request | server.extra, stream.add)
    except UserError as error:
        raise UserError(f"The request to {server.name} failed: {error}") from None
    if stream.finished_s is None or "completion_tokens" not in stream.totals:
        raise UserError(f"The stream from {server.name} lacks a finish reason or its usage.")

    text = "".join(part for _, part in stream.texts)
    first_s, first_part = stream.texts[0] if stream.texts else (stream.finished_s, "")
    num_tokens = stream.totals["completion_tokens"]
    # A chunk may hold several tokens, and no API says how many; its share of the text tells.
    in_first_chunk = max(1, num_tokens * len(first_part) / len(text)) if text else num_tokens
    num_rounds = None
    if "predicted_n" in stream.totals:
        # Each round commits one token that was not drafted.
        num_rounds = max(1, num_tokens - stream.totals.get("draft_n_accepted", 0))
    return Sample(
        server.name,
        task,
        text,
        num_tokens,
        num_timed_tokens=num_tokens - in_first_chunk,
        num_rounds=num_rounds,
        first_token_s=first_s,
        decode_s=stream.finished_s - first_s,
        prompt_tokens=stream.totals.get("prompt_tokens", 0),
        longest_pause_s=max((b - a for (a, _), (b, _) in pairwise(stream.texts)), default=0.0),
        num_drafted=stream.totals.get("draft_n", 0),
    )
