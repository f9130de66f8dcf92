"""All that SDCP's references can point to. The spec calls this the multi-level cache."""

from sdcpd.commit_log.rules import LogStorage
from sdcpd.commit_log.server.routes import CommitLogServer
from sdcpd.objects.server import ObjectServer
from sdcpd.objects.shared_memory import SharedMemory
from sdcpd.prefix_cache.server.routes import PrefixCacheServer
from sdcpd.transport.routes import Route


class Store:
    """Gathers the commit log, the objects and the prefix cache in the `serve` process.

    The router calls it directly, and workers use its routes.
    """

    def __init__(
        self,
        logs: LogStorage,
        shared_memory: SharedMemory,
        prefix_cache: PrefixCacheServer | None = None,
    ) -> None:
        self.commit_log = CommitLogServer(logs)
        self.objects = ObjectServer(shared_memory)
        self.prefix_cache = prefix_cache

    def routes(self) -> list[Route]:
        routes = self.commit_log.routes() + self.objects.routes()
        if self.prefix_cache:
            routes += self.prefix_cache.routes(self.objects.read)
        return routes
