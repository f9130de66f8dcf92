"""Measurements of a daemon that the benchmark starts itself. Each returns named figures."""

import asyncio
import signal
from statistics import fmean

import psutil

from sdcpd.bench.busy_core import core
from sdcpd.bench.busy_disk import disk
from sdcpd.bench.estimate import ratio_of_sums
from sdcpd.bench.figures import MEGABYTE, Figures
from sdcpd.bench.images import images
from sdcpd.bench.measure import WARM_UP, Sample, Workload, prompt_of_length
from sdcpd.bench.own_daemon import Setup, own_daemon, total
from sdcpd.bench.passes import passes
from sdcpd.bench.prompts import Prompt
from sdcpd.bench.report import decode_ratio, times_sooner
from sdcpd.bench.short_passes import short
from sdcpd.bench.turns import in_turn, paced
from sdcpd.errors import UserError

LONG_ANSWER = Prompt("story", "Write a long story about a lighthouse.")
CACHED_PROMPT_TOKENS = 1400
# Lets the last request's KV be saved, as a reader would.
READING_S = 1.8


async def overhead(setup: Setup, workload: Workload) -> Figures:
    """Measures what a round costs outside the models, and the memory of all processes.

    All of a request's time outside the models is charged to its rounds, which overstates it.
    """

    steps: list[tuple[float, Sample]] = []
    async with own_daemon(setup) as daemon:
        await daemon.ask(WARM_UP, max_tokens=8)
        status = await daemon.status()
        for _, prompt in paced(workload.sent, workload.limit_s):
            sample = await daemon.ask(prompt, **workload.fields)
            before, status = status, await daemon.status()
            model_s = total(status, "model_seconds") - total(before, "model_seconds")
            steps.append((sample.first_token_s + sample.decode_s - model_s, sample))
        memory = [psutil.Process(each["pid"]).memory_full_info() for each in status["instances"]]
    return {
        "outside the models, % of decoding": ratio_of_sums(
            [(100 * outside_s, sample.decode_s) for outside_s, sample in steps]
        ),
        "outside the models, ms a round": ratio_of_sums(
            [(1000 * outside_s, sample.num_rounds or 0) for outside_s, sample in steps]
        ),
        # Proportional set size counts a page that several processes share once.
        "memory of all processes, MB": sum(getattr(m, "pss", m.rss) for m in memory) / MEGABYTE,
        "model files, MB": total(status, "file_bytes") / MEGABYTE,
        "configured KV, MB": total(status, "kv_bytes") / MEGABYTE,
    }


async def recovery(setup: Setup, workload: Workload) -> Figures:
    """Kills and freezes each kind of worker in mid-answer, and measures the stream's pause."""
    figures: Figures = {}
    async with own_daemon(setup) as daemon:
        expected = await daemon.ask(LONG_ANSWER, max_tokens=workload.max_tokens)
        texts = []
        for role in ("verifier", "drafter"):
            for number in (signal.SIGKILL, signal.SIGSTOP):
                instances = (await daemon.status())["instances"]
                answer = asyncio.create_task(
                    daemon.ask(LONG_ANSWER, max_tokens=workload.max_tokens)
                )
                await asyncio.sleep(expected.first_token_s + expected.decode_s / 2)
                for instance in instances:
                    if instance["role"] == role:
                        psutil.Process(instance["pid"]).send_signal(number)
                sample = await answer
                texts.append(sample.text)
                figures[f"pause after {number.name} to the {role}, s"] = sample.longest_pause_s
    return figures | {"answers that changed": len(texts) - texts.count(expected.text)}


async def cache(setup: Setup, workload: Workload) -> Figures:
    """Measures what the prefix cache saves on a first token, and what it costs in decoding.

    A prompt's first token is paired with its own later ones, which cannot be taken in turns.
    """
    length = workload.prompt_tokens or CACHED_PROMPT_TOKENS
    # This context is so short that each prompt pushes the last out of the workers' own memory.
    context = length + workload.max_tokens + 200
    # Drafts are off, since their luck would hide a difference of a few percent.
    fields = {"cache_prompt": True, "max_tokens": workload.max_tokens, "speculative": False}
    prompts, cold = [], []
    decoded: dict[bool, list[Sample]] = {True: [], False: []}
    async with own_daemon(setup, context=context) as daemon:
        await daemon.ask(WARM_UP, max_tokens=8)
        for index, brief in paced(workload.sent, workload.limit_s):
            prompts.append(await prompt_of_length(daemon.server, workload.prompts, index, length))
            cold.append(await daemon.ask(prompts[-1], **fields))
            for caches in in_turn((False, True), index):
                await asyncio.sleep(READING_S)
                decoded[caches].append(await daemon.ask(brief, **fields | {"cache_prompt": caches}))
        if len(prompts) == 1:  # no later prompt has pushed it out
            other = await prompt_of_length(daemon.server, [WARM_UP, *workload.prompts], 0, length)
            await daemon.ask(other, **fields)
        warm = [await daemon.ask(prompt, **fields) for prompt in prompts]
        tiers = (await daemon.status())["cache"]
        if tiers["memory"]["hits"] + tiers["disk"]["hits"] < len(prompts):
            raise UserError("A prompt never left the verifier's memory; give more or longer ones.")
    async with own_daemon(setup, context=context) as daemon:
        restarted = [await daemon.ask(prompt, **fields) for prompt in prompts]
    changed = [a for a, b in zip(warm + restarted, 2 * cold, strict=True) if a.text != b.text]
    return {
        "prompt tokens": fmean(sample.prompt_tokens for sample in cold),
        "first token with nothing cached, s": fmean(sample.first_token_s for sample in cold),
        "times sooner after other conversations": times_sooner(warm, cold),
        "times sooner after a restart": times_sooner(restarted, cold),
        "decoding rate with the cache, over that without": decode_ratio(
            decoded[True], decoded[False]
        ),
        "answers that changed": len(changed),
    }


SUITES = {
    suite.__name__: suite
    for suite in (cache, core, disk, images, overhead, passes, recovery, short)
}
