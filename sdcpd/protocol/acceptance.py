"""The acceptance rules of section 6.4, and our rule 192.

Each returns the accepted tokens followed by the verifier's own. `target(i)` is asked only for the
positions that are reached, counting from 0, because building a distribution is not cheap.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.sampling import Weights, draw

# (position counted from 1, purpose) -> a value in [0, 1)
Uniforms = Callable[[int, int], float]
ACCEPTANCE_TEST = 0
EXTRA_TOKEN = 1
ROW_SUM_TOLERANCE = 1e-3


def accept_matching(draft: Sequence[int], target: Callable[[int], int]) -> list[int]:
    """Rules 1 and 192, where the target's token at each position does not depend on the draft."""
    emitted = [target(0)]
    while len(emitted) <= len(draft) and emitted[-1] == draft[len(emitted) - 1]:
        emitted.append(target(len(emitted)))
    return emitted


def accept_sampled(
    draft: Sequence[int], q: Sequence[Weights], target: Callable[[int], Weights], uniform: Uniforms
) -> list[int]:
    """Rule 2."""
    for i, token in enumerate(draft):
        p = target(i)
        if uniform(i + 1, ACCEPTANCE_TEST) >= p[token] / q[i][token]:
            residual = np.maximum(p - q[i], 0)
            return [
                *draft[:i],
                draw(residual if residual.any() else p, uniform(i + 1, EXTRA_TOKEN)),
            ]
    return [*draft, draw(target(len(draft)), uniform(len(draft) + 1, EXTRA_TOKEN))]


def cut_at_end(tokens: Sequence[int], stop: Collection[int], room: int) -> tuple[int, ...]:
    """Keeps tokens up to the first stop token, which stays, and no more than `room`."""
    length = next((i + 1 for i, token in enumerate(tokens) if token in stop), len(tokens))
    return tuple(tokens[: min(length, room)])


def publish_row(weights: Weights) -> tuple[bytes, Weights]:
    """A row for `q_rows`, and the weights as rounded for it: the drafter must draw from those."""
    row = weights.astype("<f4")
    return row.tobytes(), row.astype(np.float64)


def read_rows(data: bytes, draft: Sequence[int], width: int) -> list[Weights]:
    """Checks every row before any is used: refusing after a draw would bias the output."""
    if len(data) != 4 * width * len(draft):
        raise Problem(
            Code.BAD_PROPOSAL, f"q_rows is not {len(draft)} rows of {width} float32 values"
        )
    rows = []
    for token, stored in zip(draft, np.frombuffer(data, "<f4").reshape(-1, width), strict=True):
        # Written so that a NaN fails the test.
        if not (stored.min() >= 0 and stored[token] > 0):
            raise Problem(Code.BAD_PROPOSAL, "a row is negative, NaN, or zero at its own token")
        row = stored.astype(np.float64)
        total = row.sum()
        if not abs(total - 1) <= ROW_SUM_TOLERANCE:
            raise Problem(Code.BAD_PROPOSAL, f"a row of q_rows adds up to {total}, not 1")
        row /= total
        rows.append(row)
    return rows
