"""Counts KV memory when sequences share their starts.

When one sequence starts from a prefix of another, llama.cpp does not copy the KV: both refer to
the same cells. Equal tokens do not show this, since two sequences may have computed them apart.
So each sequence lists the spans of cells that it has lent or borrowed, from position 0 on. What
follows its last span is its own.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Span(NamedTuple):
    """A run of KV cells that several sequences may hold."""

    # The same object in every sequence that holds these cells, or the first of them.
    cells_id: object
    # It starts where the span before it ends.
    end: int


Spans = tuple[Span, ...]


def clipped(spans: Spans, length: int) -> Spans:
    """Returns the spans of a sequence that is cut back to `length`."""
    for index, span in enumerate(spans):
        if span.end >= length:
            return (*spans[:index], Span(span.cells_id, length)) if length else ()
    return spans


def lending(spans: Spans, length: int) -> Spans:
    """Returns the spans of a sequence that lends its first `length` positions."""
    num_covered = spans[-1].end if spans else 0
    return spans if length <= num_covered else (*spans, Span(object(), length))


def count_cells(sequences: Iterable[tuple[Spans, int]]) -> int:
    """Counts the cells that sequences need together, given the spans and the length of each."""
    num_own = 0
    longest_held: dict[object, int] = {}
    for spans, length in sequences:
        start = 0
        for cells_id, end in clipped(spans, length):
            longest_held[cells_id] = max(longest_held.get(cells_id, 0), end - start)
            start = end
        num_own += length - start
    return num_own + sum(longest_held.values())
