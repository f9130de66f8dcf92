"""Two ways to join instances: real TLS with real LMDB, and a simulated network and log."""

import asyncio
import contextlib
import random

import cbor2

from sdcpd.commit_log.rules import Tail
from sdcpd.commit_log.server.lmdb_logs import LmdbLogs
from sdcpd.transport.certificates import Authority, Credentials
from sdcpd.transport.client import Client
from sdcpd.transport.identity import Identity
from sdcpd.transport.server import listen, serving
from tests.support.virtual_time import Process, stop_if_dead


class TlsNode:
    def __init__(self, authority, role, folder):
        self.listener = listen("127.0.0.1", 0)
        self.uri = f"https://127.0.0.1:{self.listener.getsockname()[1]}/"
        self.folder = folder
        authority.issue(Identity(role, self.uri), folder)
        self.credentials = Credentials(folder)
        self.network = Client(self.credentials)
        self._tasks = []

    def spawn(self, work):
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def serve(self, handler):
        async def run():
            async with serving(self.listener, self.credentials, handler):
                await asyncio.Event().wait()

        self.spawn(run())

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.network.close()
        self.listener.close()


class TlsWorld:
    def __init__(self, folder):
        self._folder, self._nodes = folder, []
        self.authority = Authority(folder / "authority")
        self.logs = LmdbLogs(folder / "logs")

    def add_node(self, role):
        self._nodes.append(TlsNode(self.authority, role, self._folder / str(len(self._nodes))))
        return self._nodes[-1]

    async def close(self):
        for node in reversed(self._nodes):
            await node.stop()
        self.logs.close()


class MemoryLogs:
    """Implements LogStorage and its Transaction."""

    def __init__(self, delay):
        self.records, self._tails, self._delay = {}, {}, delay

    async def flush(self):
        await asyncio.sleep(self._delay())

    async def transact(self, work):
        await asyncio.sleep(self._delay())
        stop_if_dead()
        return work(self)

    def cut(self, log, length):
        """Loses all but the first records of a log, as a loss of power may."""
        kept = self.records[log] = self.records[log][:length]
        self._tails[log] = Tail(len(kept), cbor2.loads(kept[-1])["epoch"] if kept else 0)

    def tail(self, log):
        return self._tails.get(log, Tail())

    def record(self, log, index):
        return self.records[log][index]

    def add(self, log, record, tail):
        self.records.setdefault(log, []).append(record)
        self._tails[log] = tail


class SimulatedNode(Process):
    def __init__(self, world, role, uri):
        super().__init__()
        self.world, self.role, self.uri = world, role, uri
        self.network = self
        self.handler = None
        self.callers = {}

    def serve(self, handler):
        self.handler = handler

    async def send(self, base_uri, request):
        if not self.is_alive:
            raise asyncio.CancelledError
        answer = asyncio.get_running_loop().create_future()
        for _ in range(1 + self.world.happens("repeat")):
            self.world.wires.spawn(self.world.carry(self, base_uri, request, answer))
        return await answer

    async def stop(self):
        self.kill()


class SimulatedWorld:
    """`chances` maps drop, reset, delay and repeat to the share of messages that they hit."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.chances, self.nodes = {}, {}
        self.logs = MemoryLogs(self._latency)
        self.wires = Process()
        # A test's own reason to lose a request: (sender, request) -> bool.
        self.loses = lambda sender, request: False
        self._everyone = []

    def add_node(self, role, uri=None):
        uri = uri or f"https://{role}-{len(self.nodes)}:443/"
        self.nodes[uri] = SimulatedNode(self, role, uri)
        self._everyone.append(self.nodes[uri])
        return self.nodes[uri]

    def happens(self, fault):
        return self.random.random() < self.chances.get(fault, 0)

    def _latency(self):
        longest_s = self.random.choice((0.1, 2, 12)) if self.happens("delay") else 0.001
        return self.random.uniform(0, longest_s)

    async def _crosses(self, answer):
        await asyncio.sleep(self._latency())
        if self.happens("reset"):
            _settle(answer, ConnectionResetError("reset"))
            return False
        return not self.happens("drop")

    async def carry(self, sender, uri, request, answer):
        if self.loses(sender, request) or not await self._crosses(answer):
            return
        node = self.nodes.get(uri)
        if node is None or not node.is_alive or node.handler is None:
            _settle(answer, ConnectionRefusedError("refused"))
            return
        handling = node.spawn(node.handler(Identity(sender.role, sender.uri), request))
        await asyncio.wait([handling])
        if not node.is_alive:
            _settle(answer, ConnectionResetError("the peer died"))
        elif await self._crosses(answer):
            _settle(answer, handling.result())

    async def close(self):
        for process in (*self._everyone, self.wires):
            process.kill()
        await asyncio.sleep(1)


def _settle(answer, outcome):
    with contextlib.suppress(asyncio.InvalidStateError):
        (answer.set_exception if isinstance(outcome, Exception) else answer.set_result)(outcome)
