"""Measures a server's own work, with a model whose pass is as short as a real one's on a GPU."""

import asyncio
import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from sdcpd.api_client import Json
from sdcpd.bench.estimate import Estimate, ratio_of_sums
from sdcpd.bench.figures import Figures
from sdcpd.bench.measure import Sample, Server, Workload, measure_clients
from sdcpd.bench.own_daemon import Setup, own_daemon
from sdcpd.bench.own_peer import PEER, own_peer
from sdcpd.bench.prompts import Prompt, nonsense
from sdcpd.bench.report import decode_ratio
from sdcpd.bench.round_cost import round_cost_ms
from sdcpd.bench.turns import in_turn, paced
from sdcpd.errors import UserError
from sdcpd.generated.families import Sizes
from sdcpd.generated.model import GeneratedModel

# Its vocabulary is as large as Qwen's.
MODEL = GeneratedModel("llama", Sizes(layers=4), num_tokens=151_936, context=8192)
DRAFT_MODEL = replace(MODEL, blur=0.06)
# The figures' names, each of which follows that of a case.
OUR_MS, PEERS_MS, RATIO = "ms a token", f"ms a token of {PEER}", f"our speed over that of {PEER}"
ROUND_MS = "a round with a draft, ms outside the models"
LOOKUP_ROUND_MS = "greedy: a round with a draft from lookup, ms outside the models"
NUM_STEPS = 10
ANSWER_TOKENS = 64
NUM_CLIENTS = 8
WARM_UP_TOKENS = 16
# For a server's threads to stop spinning, so that they do not run in the other's turn.
SETTLING_S = 0.03
# Of a limit on the time. The rest is for the rounds with a draft.
RACE_SHARE = 0.55
# Each answer with drafts waits for the workers' next report, so these are fewer and longer.
DRAFTED_FACTOR = 3

# Caches are on, as they are by default. No server sees a prompt twice.
GREEDY: Json = {"cache_prompt": True, "temperature": 0, "top_k": 40}
SAMPLED: Json = GREEDY | {"temperature": 0.8, "top_p": 0.95}
# The model stays inside the string. So it keeps to the grammar by itself, as a real one mostly
# does, which is the case in which llama-server spares itself the mask.
IN_A_STRING = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "string"}}}


@dataclass(frozen=True)
class Case:
    name: str
    fields: Json
    num_clients: int = 1


CASES = (
    Case("greedy", GREEDY),
    Case("sampled", SAMPLED),
    Case("grammar", SAMPLED | {"response_format": IN_A_STRING}),
    Case(f"{NUM_CLIENTS} clients", SAMPLED, NUM_CLIENTS),
)
DRAFTED_CASES = CASES[:2]


async def short(setup: Setup, workload: Workload) -> Figures:
    """Times tokens with no draft model, beside llama-server if given, then rounds with one."""
    model = MODEL.write(setup.folder / "short.gguf")
    draft = DRAFT_MODEL.write(setup.folder / "short-draft.gguf")
    setup = replace(setup, model=str(model), config=Path(os.devnull))
    num_steps, prompts = workload.num_prompts or NUM_STEPS, nonsense()

    def paced_steps(count: int, share: float) -> Iterator[int]:
        limit_s = None if workload.limit_s is None else share * workload.limit_s
        return (step for step, _ in paced(range(count), limit_s))

    def drafted_steps() -> Iterator[int]:
        share = (1 - RACE_SHARE) / (len(DRAFTED_CASES) + 1)
        return paced_steps(math.ceil(num_steps / DRAFTED_FACTOR), share)

    length = DRAFTED_FACTOR * workload.max_tokens
    async with own_daemon(setup) as daemon:
        async with contextlib.AsyncExitStack() as stack:
            servers = [daemon.server]
            if setup.llama_server:
                threads = ["-t", str(setup.threads)] if setup.threads else []
                flags, log = ["-np", str(NUM_CLIENTS), "-kvu", *threads], setup.folder / "log"
                peer = own_peer(setup.llama_server, model, flags, setup.folder, log)
                servers.append(Server(PEER, await stack.enter_async_context(peer)))
            steps = paced_steps(num_steps, RACE_SHARE)
            figures = await _race(servers, steps, prompts, workload.max_tokens)
        figures[LOOKUP_ROUND_MS] = await round_cost_ms(
            daemon, drafted_steps(), prompts, GREEDY, length, looks_up=True
        )
    async with own_daemon(replace(setup, drafts=(str(draft),)), "drafted") as daemon:
        for case in DRAFTED_CASES:
            cost = await round_cost_ms(daemon, drafted_steps(), prompts, case.fields, length)
            figures[f"{case.name}: {ROUND_MS}"] = cost
    return figures


async def _race(
    servers: Sequence[Server], steps: Iterator[int], prompts: Iterator[Prompt], length: int
) -> Figures:
    async def ask_each(case: Case, step: int, max_tokens: int) -> dict[str, Sample]:
        group, fields = list(islice(prompts, case.num_clients)), {"max_tokens": max_tokens}
        samples = {}
        for server in in_turn(servers, step):
            await asyncio.sleep(SETTLING_S)
            sample = await measure_clients(server, group, case.fields | fields, case.num_clients)
            if sample.num_tokens != max_tokens * case.num_clients:
                raise UserError(f"{server.name} ended an answer early ({case.name}).")
            samples[server.name] = sample
        return samples

    for case in CASES:
        await ask_each(case, 0, WARM_UP_TOKENS)
    taken = [{case.name: await ask_each(case, step, length) for case in CASES} for step in steps]
    figures: Figures = {}
    for case in CASES:
        own, *peers = ([step[case.name][server.name] for step in taken] for server in servers)
        figures[f"{case.name}: {OUR_MS}"] = _ms_a_token(own)
        for peer in peers:
            figures[f"{case.name}: {PEERS_MS}"] = _ms_a_token(peer)
            figures[f"{case.name}: {RATIO}"] = decode_ratio(own, peer)
    return figures


def _ms_a_token(samples: Sequence[Sample]) -> Estimate:
    return ratio_of_sums([(1000 * each.decode_s, each.num_timed_tokens) for each in samples])
