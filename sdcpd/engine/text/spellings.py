"""Finds any of thousands of tokens' spellings in a text, in one pass."""

import os.path
import re
from collections.abc import Iterable
from itertools import groupby


def pattern_for(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern without groups that matches the longest of `spellings` at a position.

    A flat list of alternatives would be tried one by one at every position. Here spellings share
    their beginnings, as in a trie, so the cost does not grow with their number.
    """
    in_order = sorted(set(spellings) - {""})
    return re.compile(_branches(in_order) if in_order else "(?!)")


def _branches(in_order: list[str]) -> str:
    branches = []
    for _, group in groupby(in_order, lambda spelling: spelling[0]):
        alike = list(group)
        shared = os.path.commonprefix(alike)  # noqa: RUF071 (these are not paths)
        rests = [spelling[len(shared) :] for spelling in alike if spelling != shared]
        branch = re.escape(shared)
        if rests:
            branch += _branches(rests) + ("?" if alike[0] == shared else "")
        branches.append(branch)
    return f"(?:{'|'.join(branches)})"
