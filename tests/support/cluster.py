"""The real router, verifier and drafter around toy models, in either world of networks.py."""

import asyncio
import json
import random
from dataclasses import dataclass

import cbor2
from msgspec.structs import replace

from sdcpd.drafter.service import Drafter
from sdcpd.drafter.stats import DrafterStats
from sdcpd.engine.rollback.checkpoints import CheckpointedModel
from sdcpd.engine.scheduler import Scheduler
from sdcpd.objects.client import ObjectClient
from sdcpd.objects.shared_memory import SharedMemory
from sdcpd.prefix_cache.client.checkpoint_client import CheckpointClient
from sdcpd.prefix_cache.client.client import PrefixCacheClient
from sdcpd.protocol.messages import Sampling, Status, StatusRole
from sdcpd.router.contracts import Job, Target
from sdcpd.router.registry import Registry
from sdcpd.router.service import Router
from sdcpd.store import Store
from sdcpd.transport.exchange import Peer, Request, Response
from sdcpd.transport.heartbeat import STATUS_TTL_MS
from sdcpd.transport.identity import Role
from sdcpd.transport.routes import Routes
from sdcpd.verifier.service import Verifier
from tests.support.networks import SimulatedWorld
from tests.support.toy_model import ROW_WIDTH, WIDTH, ToyModel

TARGET, TOKENIZER, DRAFT_MODEL = b"t" * 32, b"k" * 32, b"d" * 32
BLOCK_TOKENS = 16
SCOPE = b"s" * 16
PROMPT = (3, 1, 4, 1, 5)
GREEDY = Sampling(temperature_milli=0)
# Extra rows are cheap, so that drafters draft.
PASS_US = tuple(50_000 + 500 * row for row in range(17))


def job(max_new=40, sampling=GREEDY, prompt=PROMPT, stop=(), scope=SCOPE, **options):
    return Job(tuple(prompt), max_new, stop, sampling, scope, **options)


def read_body(body, media_type):
    readers = {"application/sdcp+cbor": cbor2.loads, "application/problem+json": json.loads}
    return readers[media_type](body) if media_type in readers else body


@dataclass
class Exchange:
    caller: str
    server: str
    request: Request
    response: Response | None = None

    @property
    def sent(self):
        return read_body(self.request.body, self.request.media_type)

    @property
    def answer(self):
        return read_body(self.response.body, self.response.media_type)


async def until(condition, limit_s=20):
    async with asyncio.timeout(limit_s):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


class UnmarkedVerifier(Verifier):
    """It sends every extension member but `x_boot`, and so counts as knowing only the spec."""

    def status(self):
        return replace(super().status(), x_boot=None)


class SpecOnlyDrafter(Drafter):
    """It takes every verifier to know only the spec, so it always proposes, and with `q_rows`."""

    async def _assign(self, call, assignment):
        await super()._assign(call, replace(assignment, x_boot=None))


class Cluster:
    """Use with `async with`. `traffic` has every request that any instance received."""

    def __init__(
        self,
        world=None,
        seed=0,
        max_sessions=8,
        forced_rule=None,
        kv=None,
        prefers_first_verifier=False,
        vocabulary_size=WIDTH,
        routes=(),
    ):
        self.world = world or SimulatedWorld(seed)
        self.random = random.Random(seed)
        self.traffic = []
        self._routes = list(routes)
        self._max_sessions = max_sessions
        self._target = Target(TARGET, TOKENIZER, vocabulary_size)
        self._forced_rule = forced_rule
        # As the daemon prefers its own. This is the URI that a SimulatedWorld will give it.
        self._preferred_verifier = "https://verifier-1:443/" if prefers_first_verifier else ""
        self._make_router(self.world.add_node(Role.ROUTER), kv, trusted_drafters=[])

    def _make_router(self, node, kv, trusted_drafters):
        self.node = node
        self.store = Store(self.world.logs, SharedMemory(), kv)
        self.registry = Registry(trusted_drafters)
        self.router = Router(
            self._target,
            self.registry,
            self.store,
            node.network,
            self._max_sessions,
            self.random.randbytes,
            self._forced_rule,
            self._preferred_verifier,
        )

    def _run_router(self):
        self.serve(self.node, Routes(self.store.routes() + self.router.routes() + self._routes))
        self.node.running = self.node.spawn(self.router.run())

    def restart_router(self):
        """Replaces `serve` in a SimulatedWorld. Only the logs and the saved KV outlive it."""
        self.node.kill()
        node = self.world.add_node(Role.ROUTER, self.node.uri)
        self._make_router(node, self.store.prefix_cache, self.registry.trusted_drafters)
        self._run_router()

    async def __aenter__(self):
        self._run_router()
        return self

    async def __aexit__(self, *_):
        await self.world.close()

    def serve(self, node, handler):
        async def record(caller, request):
            exchange = Exchange(caller.uri, node.uri, request)
            self.traffic.append(exchange)
            exchange.response = await handler(caller, request)
            return exchange.response

        node.serve(record)

    def exchanges(self, path_end, server=None):
        return [
            e
            for e in self.traffic
            if e.request.path.partition("?")[0].endswith(path_end)
            and (server is None or e.server == server.uri)
        ]

    def _base_status(self, node, role, model, **extensions):
        return Status(
            instance=node.uri,
            role=role,
            load=0,
            queue=0,
            ttl_ms=STATUS_TTL_MS,
            x_boot=self.random.randbytes(16),
            x_model=model,
            x_binding=model if self.store.prefix_cache else None,
            **extensions,
        )

    def _run(self, node, service):
        node.service = service
        self.serve(node, Routes(service.routes()))
        node.running = node.spawn(service.run())
        return node

    def _scheduler(self, node, model, pass_s, waits_for_room):
        node.model, node.gate = model, asyncio.Event()
        node.gate.set()

        async def forward(chunks):
            await asyncio.sleep(pass_s(chunks) if callable(pass_s) else pass_s)
            await node.gate.wait()
            return model.forward(chunks)

        return Scheduler(model, forward, waits_for_room, prefill_row_s=0.001)

    def _prefix_cache(self, role, base_status, scheduler, objects, router):
        if scheduler and scheduler.model.capabilities.can_save and self.store.prefix_cache:
            pages = self.store.prefix_cache.index.memory.descriptor
            has_checkpoints = isinstance(scheduler.model, CheckpointedModel)
            return (CheckpointClient if has_checkpoints else PrefixCacheClient)(
                scheduler, objects, router, role, base_status.x_binding, BLOCK_TOKENS, pages
            )
        return None

    def start_verifier(
        self,
        model=None,
        pass_s=0.001,
        pass_us=PASS_US,
        node=None,
        memory=None,
        compile_grammar=None,
        kind=Verifier,
        image_rows=0,
        context=None,
    ):
        node = node or self.world.add_node(Role.VERIFIER)
        model = model or ToyModel()
        base_status = self._base_status(
            node,
            StatusRole.VERIFIER,
            TARGET,
            x_tokenizer=TOKENIZER,
            x_pass_us=pass_us,
            x_image_rows=image_rows,
            x_context=context,
            x_takes_drafts=model.capabilities.can_cut_back or isinstance(model, CheckpointedModel),
        )
        router = Peer(node.network, self.node.uri)
        node.num_draws = 0

        def random_bytes(count):
            node.num_draws += 1
            return self.random.randbytes(count)

        node.scheduler = scheduler = self._scheduler(node, model, pass_s, True)
        objects = ObjectClient(router, memory or SharedMemory())
        node.prefix_cache = self._prefix_cache(
            Role.VERIFIER, base_status, scheduler, objects, router
        )
        return self._run(
            node,
            kind(
                base_status,
                scheduler,
                objects,
                router,
                self._max_sessions,
                random_bytes,
                node.prefix_cache,
                compile_grammar,
                ROW_WIDTH,
            ),
        )

    def start_drafter(
        self,
        model=None,
        step_s=0.0,
        trusted=True,
        node=None,
        randomness=None,
        memory=None,
        first_step_s=None,
        row_s=None,
        tokenizer=TOKENIZER,
        vocabularies=None,
        kind=Drafter,
    ):
        """`model` is a ToyModel, or "lookup"."""
        node = node or self.world.add_node(Role.DRAFTER)
        if trusted and node.uri not in self.registry.trusted_drafters:
            self.registry.trusted_drafters.append(node.uri)
        scheduler = None
        if model != "lookup":
            scheduler = self._scheduler(node, model or ToyModel(noise=0.8), step_s, False)
        node.scheduler = scheduler
        base_status = self._base_status(
            node, StatusRole.DRAFTER, DRAFT_MODEL, x_tokenizer=tokenizer if scheduler else None
        )
        router = Peer(node.network, self.node.uri)
        objects = ObjectClient(router, memory or SharedMemory())
        randomness = randomness or random.Random(self.random.random())
        return self._run(
            node,
            kind(
                base_status,
                scheduler,
                DrafterStats(first_step_s or step_s, row_s or step_s / 50),
                objects,
                router,
                self._max_sessions,
                randomness,
                self._prefix_cache(Role.DRAFTER, base_status, scheduler, objects, router),
                vocabularies,
            ),
        )

    async def joined(self, *nodes):
        await until(lambda: all(node.uri in self.registry.instances for node in nodes))

    async def generate(self, job, received=None, resumed=None):
        """Tokens are added to `received` as they arrive."""
        received = [] if received is None else received
        with self.router.start(job, resumed=resumed) as generation:
            self.generation = generation
            async for output in generation.outputs():
                assert output.start == len(received)
                received += output.tokens
                self.last_output = output
        return received
