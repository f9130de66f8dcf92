"""Compares servers' embedding throughput: python -m scripts.time_embeddings NAME=URL ...

Each URL is a server's root, such as http://127.0.0.1:8642. The servers take turns in every round
and get the same texts, which are new in each round, so that no cache helps. Ratios are against
the first server, with their 95% intervals.
"""

import argparse
import asyncio
import dataclasses
import json
import random
import time

import aiohttp

from sdcpd.bench.estimate import ratio_of_sums
from sdcpd.bench.machine import MachineWatch
from sdcpd.bench.turns import in_turn

WORDS = """the of and to in a is that for it as was with be by on not river city winter market
engine garden letter question history water mountain children evening machine library quickly
northern government measurement unexpectedly photosynthesis harbour tokenisation"""
# By name: requests, texts in each, words in each text, and clients at once.
CASES = {
    "single short texts": (32, 1, 10, 1),
    "single paragraphs": (8, 1, 120, 1),
    "single short texts, 8 clients": (48, 1, 10, 8),
    "a batch of short texts": (1, 128, 10, 1),
    "a batch of paragraphs": (1, 16, 120, 1),
}


async def embed(session, url, model, texts):
    """Returns the number of tokens that the server counted."""
    body = {"model": model, "input": texts}
    async with session.post(f"{url.rstrip('/')}/v1/embeddings", json=body) as response:
        if not response.ok:
            raise SystemExit(f"{url} answered {response.status}: {await response.text()}")
        reply = await response.json()
    if len(reply["data"]) != len(texts):
        raise SystemExit(f"{url} gave {len(reply['data'])} vectors for {len(texts)} texts.")
    return reply["usage"]["prompt_tokens"]


async def timed(session, url, model, requests, num_clients):
    """Returns the seconds taken and the tokens counted."""
    waiting = iter(requests)

    async def client():
        return sum([await embed(session, url, model, texts) for texts in waiting])

    started = time.perf_counter()
    counts = await asyncio.gather(*(client() for _ in range(num_clients)))
    return time.perf_counter() - started, sum(counts)


async def compare(session, servers, model, case, num_rounds):
    """Returns each server's rates and its ratio, by its name."""
    num_requests, num_texts, num_words, num_clients = CASES[case]
    generator, words = random.Random(case), WORDS.split()
    results = {name: [] for name in servers}
    for number in range(num_rounds):
        requests = [
            [" ".join(generator.choices(words, k=num_words)) for _ in range(num_texts)]
            for _ in range(num_requests)
        ]
        for name in in_turn(list(servers), number):
            results[name].append(await timed(session, servers[name], model, requests, num_clients))
    first = next(iter(results.values()))
    figures = {}
    for name, rounds in results.items():
        total_s = sum(seconds for seconds, _ in rounds)
        pairs = [(base, seconds) for (base, _), (seconds, _) in zip(first, rounds, strict=True)]
        figures[name] = {
            "texts_per_second": num_rounds * num_requests * num_texts / total_s,
            "tokens_per_second": sum(tokens for _, tokens in rounds) / total_s,
            "ratio": ratio_of_sums(pairs),
        }
    return figures


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--model", default="local")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not all("=" in each for each in arguments.servers):
        parser.error("give each server as NAME=URL")
    servers = dict(each.split("=", 1) for each in arguments.servers)
    async with aiohttp.ClientSession() as session:
        for url in servers.values():  # loads the model
            await embed(session, url, arguments.model, [WORDS] * 8)
        watch = MachineWatch()
        cases = {
            case: await compare(session, servers, arguments.model, case, arguments.rounds)
            for case in CASES
        }
    if arguments.json:
        print(json.dumps({"machine": watch.so_far(), "cases": cases}, default=dataclasses.asdict))
        return
    for case, figures in cases.items():
        print(case)
        for name, each in figures.items():
            rates = "{texts_per_second:9.1f} texts/s{tokens_per_second:9.0f} tokens/s"
            print(f"  {name:<16}{rates.format(**each)}  {each['ratio'].shown('x')}")
    print(watch.so_far())


if __name__ == "__main__":
    asyncio.run(main())
