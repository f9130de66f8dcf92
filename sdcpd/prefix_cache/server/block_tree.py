"""Which blocks are saved, arranged so that a prompt's longest saved prefix is quick to find."""

import bisect
import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile

from sdcpd.prefix_cache.blocks import MAX_BLOCK_TOKENS, PIECE, Block, is_piece
from sdcpd.prefix_cache.server.disk_files import Entry
from sdcpd.token_lists import common_length


class BlockTree:
    """A prefix tree of blocks, in which each path from a root spells a saved sequence.

    A block's children are sorted by their tokens. The child that shares most with a prompt is
    therefore next to the place where the prompt would be inserted, and bisection finds it among any
    number of conversations.

    One thread changes the tree. Any thread may search it or call `chain`, whose lock is never held
    while a file is read or written.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        # A parent's name -> each child's tokens and name.
        self._children: dict[str, list[tuple[tuple[int, ...], str]]] = {}
        self._lock = threading.Lock()

    def add(self, name: str, entry: Entry) -> None:
        with self._lock:
            self.entries[name] = entry
            siblings = self._children.setdefault(entry.block.parent, [])
            bisect.insort(siblings, (entry.block.tokens, name))

    def remove(self, name: str) -> None:
        with self._lock:
            block = self.entries.pop(name).block
            siblings = self._children[block.parent]
            del siblings[bisect.bisect_left(siblings, (block.tokens, name))]
            if not siblings:
                del self._children[block.parent]

    def has_children(self, name: str) -> bool:
        return name in self._children

    def children(self, name: str) -> Iterator[str]:
        return (child for _, child in self._children.get(name, ()))

    def subtree(self, name: str) -> list[str]:
        """Returns the named block and all that follow it, each after its parent."""
        names = [name] if name in self.entries else []
        for parent in names:
            names.extend(self.children(parent))
        return names

    def lineage(self, name: str) -> Iterator[str]:
        """Yields the named block, its parent, and so on back to the first block."""
        while entry := self.entries.get(name):
            yield name
            name = entry.block.parent

    def chain(self, name: str) -> list[Block]:
        """Returns the blocks that lead to the named one, and then that one."""
        with self._lock:
            return [self.entries[each].block for each in self.lineage(name)][::-1]

    def find(self, root: str, tokens: Sequence[int]) -> list[Block]:
        """Returns the chain that has most of `tokens`. Its last block may match only in part."""
        blocks: list[Block] = []
        parent = root
        start = 0
        with self._lock:
            while True:
                window = tuple(tokens[start : start + MAX_BLOCK_TOKENS])
                name, num_shared = self._closest_child(parent, window)
                if not num_shared:
                    return blocks
                blocks.append(self.entries[name].block)
                if num_shared < len(blocks[-1].tokens):
                    return blocks
                parent = name
                start += num_shared

    def find_checkpoint(self, root: str, tokens: Sequence[int]) -> list[Block]:
        """Returns the chain to the last whole checkpoint within `tokens`, with all its pieces."""
        path = list(takewhile(lambda block: not is_piece(block), self.find(root, tokens)))
        starts = list(accumulate((len(block.tokens) for block in path), initial=0))
        if path and tuple(tokens[starts[-2] : starts[-1]]) != path[-1].tokens:
            path.pop()
        with self._lock:
            for depth in reversed(range(len(path) + 1)):
                parent = path[depth - 1].name if depth else root
                window = tuple(tokens[starts[depth] : starts[depth] + MAX_BLOCK_TOKENS])
                firsts = [
                    (len(held), name)
                    for held, name in self._children.get(parent, ())
                    if held[-1] >= PIECE and held[:-1] == window[: len(held) - 1]
                ]
                for _, name in sorted(firsts, reverse=True):
                    pieces = [self.entries[each].block for each in self.subtree(name)]
                    if pieces[-1].tokens[-1] != PIECE:
                        return [*path[:depth], *pieces]
        return []

    def _closest_child(self, parent: str, tokens: tuple[int, ...]) -> tuple[str, int]:
        """Returns the child that begins with most of `tokens`, and with how many."""
        children = self._children.get(parent, [])
        place = bisect.bisect_right(children, tokens, key=lambda child: child[0])
        neighbours = children[max(0, place - 1) : place + 1]
        matches = [(name, common_length(held, tokens)) for held, name in neighbours]
        return max(matches, key=lambda match: match[1], default=("", 0))
