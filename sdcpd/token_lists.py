"""Comparing lists of tokens."""

from collections.abc import Sequence

HEAD_TOKENS = 256


def common_length(first: Sequence[int], second: Sequence[int], known: int = 0) -> int:
    """Returns the length of the two sequences' common start, whose first `known` are not checked.

    Both must be of one type, as a list never equals a tuple.
    """
    # Bisection keeps the comparing in C; a Python loop over a long context would show in a round.
    high = min(len(first), len(second))
    low = min(known, high)
    # Most lists that differ do so early, and this spares copying half of each to find that out.
    head = low + HEAD_TOKENS
    if high > head and first[low:head] != second[low:head]:
        high = head
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
