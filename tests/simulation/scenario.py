"""One seeded run of the real roles under faults, and what must hold after it."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import cbor2

from sdcpd.drafter.service import Drafter
from sdcpd.engine.failed_passes import FAILURES_TO_GIVE_UP
from sdcpd.engine.rollback.recurrent import RecurrentModel
from sdcpd.prefix_cache.memory_tier import PAGE_BYTES, MemoryTier
from sdcpd.prefix_cache.server.disk_tier import DiskTier
from sdcpd.prefix_cache.server.index import PrefixIndex
from sdcpd.prefix_cache.server.routes import PrefixCacheServer
from sdcpd.protocol.messages import FixedDraft, LogitOptions, Sampling
from sdcpd.protocol.records import LogHeader
from sdcpd.router.contracts import Job
from sdcpd.router.generation import Generation, GenerationFailed
from sdcpd.transport.exchange import CALL_TIMEOUT_S
from sdcpd.transport.identity import Role
from sdcpd.verifier.session_runner import IDLE_LIMIT_S
from tests.support import plain_sampling
from tests.support.cluster import GREEDY, Cluster, SpecOnlyDrafter, job
from tests.support.commit_logs import num_committed
from tests.support.toy_model import (
    STOP,
    WIDTH,
    ToyGrammar,
    ToyHybrid,
    ToyModel,
    decode_plainly,
    logits_after,
)
from tests.support.virtual_time import run_virtually

RECOVERY_LIMIT_S = 180
# Fewer than would make the router blame the request, which test_recovery.py covers.
MAX_VERIFIER_FAULTS = 3


class NoDisk(DiskTier):
    def __init__(self):
        super().__init__(Path(), 0)

    def open(self):
        return []


class CountedRecurrentModel(RecurrentModel):
    """Notes in `seen` each way in which it has used a checkpoint."""

    def __init__(self, model, max_checkpoints, seen):
        super().__init__(model, max_checkpoints)
        self._seen = seen

    def share_prefix(self, source, empty, length):
        length = super().share_prefix(source, empty, length)
        self._seen["checkpoint shared"] += length > 0
        return length

    def truncate(self, sequence, length):
        reached = super().truncate(sequence, length)
        self._seen["back to a checkpoint"] += 0 < reached < length
        return reached

    def load_checkpoint(self, sequence, end, data):
        is_loaded = super().load_checkpoint(sequence, end, data)
        self._seen["checkpoint loaded"] += is_loaded
        return is_loaded


class ToyVocabularies:
    async def of(self, digest):
        return SimpleNamespace(grammars=SimpleNamespace(compile=ToyGrammar))


@dataclass
class Request:
    """What the front end knows of a request. That of a background one outlives `serve`."""

    job: Job
    is_background: bool
    # The most that any router has delivered.
    received: list[int] = field(default_factory=list)
    header: LogHeader | None = None
    generation: Generation | None = None
    client: asyncio.Task | None = None
    has_ended: bool = False


class Scenario:
    def __init__(self, seed):
        self.random = random.Random(seed)
        pages = self.random.choice((0, 2, 50))
        self.kv = PrefixCacheServer(
            PrefixIndex(MemoryTier(pages * PAGE_BYTES), NoDisk(), 3600, lambda: 0)
        )
        self.cluster = Cluster(seed=seed, max_sessions=self.random.choice((2, 8)), kv=self.kv)
        self.world = self.cluster.world
        self.workers = {}  # URI -> how to start it again
        # A long one ends a turn far enough in for a checkpoint, which the requests then share.
        self.system_prompt = self.random.choice(([], [], [*[3, 5, 7] * 23, STOP]))
        self.failing = {Role.VERIFIER: set(), Role.DRAFTER: set()}
        self.requests = []
        # The share of the faults that hit `serve`.
        self.serve_fault_chance = self.random.choice((0, 0, 0.3, 0.8))
        # Each log as it was before it lost its tail.
        self.uncut_logs = []
        self.seen = Counter()

    async def run(self):
        async with self.cluster:
            self._start_workers()
            self.requests = [self._random_request() for _ in range(self.random.randint(1, 4))]
            self._start_clients(self.requests)
            self.world.chances = {
                fault: self.random.choice((0, 0.01, 0.06))
                for fault in ("drop", "reset", "delay", "repeat")
            }
            for _ in range(self.random.randint(1, 7)):
                await asyncio.sleep(self.random.expovariate(self.random.choice((5, 1, 0.3))))
                if not all(request.client.done() for request in self.requests):
                    await self._fault()
            self._heal()
            clients = [request.client for request in self.requests]
            _, unfinished = await asyncio.wait(clients, timeout=RECOVERY_LIMIT_S)
            assert not unfinished, "a session did not end once the faults had stopped"
            # Lets a deposed verifier that has only now woken up try its append.
            await asyncio.sleep(1)
            self._check_logs()
            self.seen["KV loaded"] += self.kv.index.stats()["memory"]["hits"]
            for role, toys in self.failing.items():
                self.seen[f"failed pass {role}"] += sum(toy.num_failed_passes for toy in toys)
            for request in self.requests:
                if not request.client.cancelled():
                    request.client.result()
                assert request.has_ended or not request.is_background
            for node in self.world.nodes.values():
                assert not node.running.done(), node.running.result()
        return self

    def _start_workers(self):
        cluster, choose = self.cluster, self.random.choice
        capacity = choose((80, 4096)) + len(self.system_prompt)
        # Only the quickest passes make rounds share their appends often.
        pass_s = choose((0.015, 0.04, 0.1))
        # Workers of one role share saved KV, so all of them have checkpoints, or none has.
        snapshots = {
            role: choose((None, None, None, 0, 3)) for role in (Role.VERIFIER, Role.DRAFTER)
        }

        def model(node, noise=0.0):
            if snapshots[node.role] is None:
                node.toy = ToyModel(noise, capacity)
                return node.toy
            node.toy = ToyHybrid(snapshots[node.role], noise=noise, capacity=capacity)
            return CountedRecurrentModel(node.toy, choose((2, 20)), self.seen)

        def verifier(node):
            cluster.start_verifier(model(node), pass_s, node=node, compile_grammar=ToyGrammar)

        def drafter(noise, trusted):
            return lambda node: cluster.start_drafter(
                "lookup" if noise is None else model(node, noise),
                0.004,
                trusted,
                node,
                # A drafter that cannot get the vocabulary drafts as if there were no grammar.
                vocabularies=choose((ToyVocabularies(), ToyVocabularies(), None)),
                kind=choose((Drafter, Drafter, SpecOnlyDrafter)),
            )

        plans = [(Role.VERIFIER, verifier)] * choose((1, 2)) + [
            (Role.DRAFTER, drafter(choose((None, 0.5, 1.0, 50.0)), choose((True, True, False))))
            for _ in range(choose((0, 1, 2, 2)))
        ]
        for role, start in plans:
            node = self.world.add_node(role)
            self.workers[node.uri] = start
            start(node)

    def _random_request(self):
        wanted = self._random_job()
        # The front end gives every background request a seed.
        is_repeatable = wanted.sampling.top_k is None
        return Request(wanted, is_background=is_repeatable and self.serve_fault_chance > 0)

    def _random_job(self):
        choose = self.random.choice
        seeded = Sampling(temperature_milli=900, seed=self.random.getrandbits(64))
        sampling = choose((GREEDY, seeded, Sampling(top_k=3)))
        has_grammar = sampling.top_k is None and self.random.random() < 0.4
        question = [self.random.randrange(WIDTH) for _ in range(choose((0, 3, 20)))]
        fixed_draft = FixedDraft(source=choose(("model", "lookup")), length=choose((2, 6)))
        return job(
            max_new=self.random.randint(1, 50),
            sampling=sampling,
            prompt=[*self.system_prompt, 1, 2, *question],
            stop=choose(((), (STOP,))),
            speculative=self.random.random() < 0.9,
            fixed_draft=choose((None, None, None, fixed_draft)),
            logit_options=LogitOptions(grammar=choose("abc")) if has_grammar else None,
        )

    def _start_clients(self, requests):
        for request in requests:
            request.client = self.cluster.node.spawn(self._client(request))

    async def _client(self, request):
        await asyncio.sleep(self.random.uniform(0, 1))
        wanted, received = request.job, request.received
        leaves = self.random.random() < 0.1 and not request.is_background
        try:
            async with asyncio.timeout(self.random.uniform(0, 3) if leaves else None):
                await self._read_answer(request)
        except TimeoutError:
            self.seen["client left"] += 1
        except GenerationFailed as failure:
            raise AssertionError(f"a healthy request failed: {failure}") from None
        else:
            self.seen["finished under a grammar"] += wanted.logit_options is not None
            assert len(received) == wanted.max_new or received[-1] in wanted.stop
        _check_is_targets(wanted, received)
        request.has_ended = True

    async def _read_answer(self, request):
        tokens, known = [], request.received
        with self.cluster.router.start(request.job, resumed=request.header) as generation:
            if request.header:
                self._note_resumption(request, generation)
            request.header, request.generation = generation.header, generation
            async for output in generation.outputs():
                assert (output.start, len(output.x_origins)) == (len(tokens), len(output.tokens))
                tokens += output.tokens
                assert tokens[: len(known)] == known[: len(tokens)], "the output has changed"
                known += tokens[len(known) :]
        assert tokens == known

    def _note_resumption(self, request, generation):
        stored = self.world.logs.records.get(generation.commit_log.key, [])
        records = [cbor2.loads(record) for record in stored]
        num_logged = num_committed(records)
        self.seen.update(
            {
                "resumed with output": num_logged > 0,
                "resumed under a grammar": num_logged > 0 and bool(request.job.logit_options),
                "resumed again": num_logged > 0 and request.generation.is_resumed,
                "resumed without a log": not records,
                "resumed behind the client": 0 < num_logged < len(request.received),
                "resumed ahead of the client": num_logged > len(request.received),
                "resumed after its ending": any("x_end" in record for record in records),
            }
        )

    async def _restart_serve(self):
        cluster, choose = self.cluster, self.random.choice
        background = [each for each in self.requests if each.is_background]
        how = choose(("kill", "stop", "power loss"))
        self.seen[f"{how} serve"] += 1
        if how == "stop":
            for request in self.requests:
                if request.is_background and request.generation:
                    request.generation.suspend()
                request.client.cancel()
            await asyncio.sleep(choose((0, 0.001, 1)))
            cluster.node.running.cancel()
            await asyncio.sleep(choose((0, 0.1)))
        cluster.node.kill()
        # Those that are spared are on other hosts.
        for uri in self.workers:
            if self.random.random() < 0.5:
                self.world.nodes[uri].kill()
        if how == "power loss":
            for log, stored in self.world.logs.records.items():
                self.uncut_logs.append(list(stored))
                self.world.logs.cut(log, self.random.randint(0, len(stored)))
        await asyncio.sleep(choose((0.01, 0.01, 3, 2 * IDLE_LIMIT_S)))
        cluster.restart_router()
        for uri in self.workers:
            if not self.world.nodes[uri].is_alive:
                self._revive(self.world.nodes[uri])
        # The store takes appends while the model loads.
        await asyncio.sleep(choose((0, 0, 2, 2 * IDLE_LIMIT_S)))
        for request in background:
            if not request.client.cancelled():
                request.client.result()
        # One that has ended is resumed too if `serve` died before it had stored that.
        self._start_clients([r for r in background if not r.has_ended or choose((False, True))])

    async def _sleep_serve_alone(self):
        self.seen["verifier faults"] += 1
        if self.seen["verifier faults"] <= MAX_VERIFIER_FAULTS:
            self.seen["sleep serve"] += 1
            self.cluster.node.freeze()
            await asyncio.sleep(3 * IDLE_LIMIT_S)
            self.cluster.node.thaw()

    async def _fault(self):
        if self.random.random() < self.serve_fault_chance:
            sleeps = self.random.random() < 0.15
            return await (self._sleep_serve_alone() if sleeps else self._restart_serve())
        if self.random.random() < 0.1:
            return await self._sleep_whole_machine()
        node = self.world.nodes[self.random.choice(list(self.workers))]
        if not node.is_alive or node.is_frozen:
            return self._revive(node)
        if hasattr(node, "toy") and self.random.random() < 0.15:
            return self._fail_a_pass(node)
        if node.role == Role.VERIFIER:
            self.seen["verifier faults"] += 1
            if self.seen["verifier faults"] > MAX_VERIFIER_FAULTS:
                return None
            if self.random.random() < 0.2:
                return await self._freeze_in_a_group(node)
        fault = self.random.choice(("kill", "restart", "freeze", "long freeze"))
        self.seen[f"{fault} {node.role}"] += 1
        (node.freeze if "freeze" in fault else node.kill)()
        if fault == "long freeze":
            await asyncio.sleep(self.random.uniform(4, 8))
        if fault in ("restart", "long freeze"):
            self._revive(node)
        return None

    async def _freeze_in_a_group(self, node):
        """Freezes a verifier as it sends several records, which chance alone would seldom do."""

        def loses(sender, request):
            if sender is node and request.method == "POST" and "cache/logs/" in request.path:
                node.freeze()
            return sender is node and node.is_frozen

        self.world.loses = loses
        await asyncio.sleep(CALL_TIMEOUT_S + 2)  # so that it sends them again as it wakes
        self.world.loses = lambda *_: False
        node.thaw()

    def _fail_a_pass(self, node):
        """The pass fails part of the way through, and so leaves its sequences half written."""
        self.seen["passes set to fail"] += 1
        if self.seen["passes set to fail"] >= FAILURES_TO_GIVE_UP:
            return
        node.toy.rows_until_failure = self.random.randrange(12)
        self.failing[node.role].add(node.toy)

    async def _sleep_whole_machine(self):
        self.seen["sleep"] += 1
        awake = [p for p in (*self.world.nodes.values(), self.world.wires) if not p.is_frozen]
        for process in awake:
            process.freeze()
        await asyncio.sleep(3600)
        self.random.shuffle(awake)
        for process in awake:
            process.thaw()

    def _revive(self, node):
        if node.is_alive:
            node.thaw()
        else:
            self.workers[node.uri](self.world.add_node(node.role, node.uri))

    def _heal(self):
        self.world.chances = {}
        for uri in self.workers:
            self._revive(self.world.nodes[uri])

    def _check_logs(self):
        logged = []
        committed = set()
        for stored in (*self.uncut_logs, *self.world.logs.records.values()):
            records = [cbor2.loads(record) for record in stored]
            epochs = [record["epoch"] for record in records]
            assert epochs == sorted(epochs), "a fenced epoch committed"
            commits = [record for record in records if "round" in record]
            assert [c["round"] for c in commits] == list(range(1, len(commits) + 1))
            committed |= {(c["epoch"], c["digest"]) for c in commits}
            prompts = [record["x_open"]["prompt"] for record in records if "x_open" in record]
            logged.append((prompts, [token for commit in commits for token in commit["emitted"]]))
            self.seen["tokens decoded alone in one round"] += any(
                len(c["emitted"]) > 1 and "x_verdict" not in c for c in commits
            )
            has_failed_over = len({c["epoch"] for c in commits}) > 1
            self.seen["failovers with output"] += has_failed_over
            self.seen["failovers under a grammar"] += has_failed_over and any(
                record.get("x_open", {}).get("shaping") for record in records
            )
        for request in self.requests:
            received = request.received
            assert not received or any(
                prompts == [list(request.job.prompt)] and tokens[: len(received)] == received
                for prompts, tokens in logged
            ), "tokens were released that the log does not hold"
        for exchange in self.cluster.traffic:
            path = exchange.request.path
            if path == "proposals":
                self.seen.update({"q_rows", "x_rows"} & exchange.sent.keys())
                if exchange.response and exchange.response.status == 200:
                    verdict = exchange.answer
                    is_lost = (verdict["epoch"], verdict["digest"]) not in committed
                    assert not is_lost or exchange.sent.get("x_early"), "a verdict was not logged"
                    self.seen["early verdict never logged"] += is_lost
            elif path.startswith("cache/logs/") and exchange.request.method == "POST":
                if "records" in exchange.sent and exchange.response:
                    is_refused = exchange.response.status >= 400
                    self.seen["group refused" if is_refused else "group appended"] += 1
            elif "/release" in path:
                self.seen["released"] += bool(exchange.response and exchange.response.status < 300)
            elif "/output" in path:
                self.seen["quiet poll" if "quiet" in path else "poll"] += 1
            if exchange.response and exchange.response.status >= 400:
                assert exchange.response.status != 500, exchange
                self.seen[exchange.answer.get("title") or exchange.answer["x_code"]] += 1


def _check_is_targets(request, received):
    if request.sampling.top_k is None:
        grammar = request.logit_options and request.logit_options.grammar
        expected = decode_plainly(
            request.prompt, request.max_new, request.sampling, request.stop, grammar
        )
        assert received == expected[: len(received)], "the output is not the target's"
        return
    for index, token in enumerate(received):
        logits = logits_after([*request.prompt, *received[:index]])
        assert plain_sampling.distribution(logits, request.sampling)[token] > 0


def simulate(seed):
    scenario = Scenario(seed)
    try:
        return run_virtually(scenario.run())
    except BaseException as error:
        error.add_note(f"simulation seed {seed}")
        raise
    finally:
        scenario.kv.close()
