"""The order in which one tier gives up its blocks."""

from collections import OrderedDict
from collections.abc import Iterator


class EvictionQueue:
    """A tier's blocks, least recently used first.

    A block may reach the front while blocks that follow it still depend on it. It is then parked,
    so that later evictions need not pass over it again, and it returns to the front when one of
    its children goes. A chain is thus evicted from its end, at a constant cost for each block.
    """

    def __init__(self) -> None:
        self._queued: OrderedDict[str, None] = OrderedDict()
        self._parked: set[str] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(self._queued)

    def note_use(self, name: str) -> None:
        self._parked.discard(name)
        self._queued[name] = None
        self._queued.move_to_end(name)

    def remove(self, name: str) -> None:
        self._parked.discard(name)
        self._queued.pop(name, None)

    def park(self, name: str) -> None:
        del self._queued[name]
        self._parked.add(name)

    def unpark(self, name: str) -> None:
        if name in self._parked:
            self.note_use(name)
            self._queued.move_to_end(name, last=False)
