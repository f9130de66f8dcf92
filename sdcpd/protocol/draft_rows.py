"""The distributions that a draft was drawn from under rule 2, in their two forms on the wire.

`q_rows` is the spec's: an object with a float for every token of the vocabulary. `x_rows` is ours:
a member of the proposal itself, with only the tokens that the drafter could have drawn.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sdcpd.protocol.noise import Ids
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.sampling import SparseRow

ROW_SUM_TOLERANCE = 1e-3


def write_dense(rows: Sequence[SparseRow], width: int) -> bytes:
    dense = np.zeros((len(rows), width), "<f4")
    for place, row in enumerate(rows):
        dense[place, row.ids] = row.weights
    return dense.tobytes()


def write_sparse(rows: Sequence[SparseRow]) -> tuple[bytes, ...]:
    return tuple(r.ids.astype("<u4").tobytes() + r.weights.astype("<f4").tobytes() for r in rows)


def read_dense(data: bytes, draft: Sequence[int], width: int) -> list[SparseRow]:
    """Reads and checks all of `q_rows` first, as refusing after a draw would bias the output."""
    if len(data) != 4 * width * len(draft):
        raise Problem(
            Code.BAD_PROPOSAL, f"q_rows is not {len(draft)} rows of {width} float32 values"
        )
    rows = []
    for token, stored in zip(draft, np.frombuffer(data, "<f4").reshape(-1, width), strict=True):
        ids = np.flatnonzero(stored != 0)
        rows.append(_checked(ids, stored[ids], token))
    return rows


def read_sparse(given: Sequence[bytes], draft: Sequence[int], width: int) -> list[SparseRow]:
    """Reads `x_rows`, with the same checks as `read_dense`."""
    if len(given) != len(draft) or any(not data or len(data) % 8 for data in given):
        raise Problem(Code.BAD_PROPOSAL, f"x_rows is not {len(draft)} rows of ids and weights")
    rows = []
    for token, data in zip(draft, given, strict=True):
        ids = np.frombuffer(data, "<u4", len(data) // 8).astype(np.intp)
        if ids[-1] >= width or (ids[1:] <= ids[:-1]).any():
            raise Problem(Code.BAD_PROPOSAL, f"a row's ids must ascend, and be below {width}")
        rows.append(_checked(ids, np.frombuffer(data, "<f4", offset=len(data) // 2), token))
    return rows


def _checked(ids: Ids, stored: NDArray[np.float32], token: int) -> SparseRow:
    # Written so that a NaN fails the test.
    if not (len(ids) and stored.min() >= 0 and stored[ids == token].any()):
        raise Problem(Code.BAD_PROPOSAL, "a row is negative, NaN, or zero at its own token")
    weights = stored.astype(np.float64)
    total = weights.sum()
    if not abs(total - 1) <= ROW_SUM_TOLERANCE:
        raise Problem(Code.BAD_PROPOSAL, f"a row adds up to {total}, not 1")
    return SparseRow(ids, weights / total)
