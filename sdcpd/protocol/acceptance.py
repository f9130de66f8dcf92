"""The acceptance rules of section 6.4, and our rule 192.

Each returns the accepted tokens followed by the verifier's own. `target(i)` is asked only for the
positions that are reached, counting from 0, because building a distribution is not cheap.
"""

from collections.abc import Callable, Collection, Sequence

from sdcpd.protocol.sampling import Distribution, SparseRow

# (position counted from 1, purpose) -> a value in [0, 1)
Uniforms = Callable[[int, int], float]
ACCEPTANCE_TEST = 0
EXTRA_TOKEN = 1


def accept_matching(draft: Sequence[int], target: Callable[[int], int]) -> list[int]:
    """Applies rule 1 or 192, where the target's token at a position is fixed whatever the draft."""
    emitted = [target(0)]
    while len(emitted) <= len(draft) and emitted[-1] == draft[len(emitted) - 1]:
        emitted.append(target(len(emitted)))
    return emitted


def accept_sampled(
    draft: Sequence[int],
    q: Sequence[SparseRow],
    target: Callable[[int], Distribution],
    uniform: Uniforms,
) -> list[int]:
    """Applies rule 2: accepts a token with chance p/q, and else draws from what p has over q."""
    for i, token in enumerate(draft):
        p = target(i)
        if uniform(i + 1, ACCEPTANCE_TEST) >= p.chance(token) / q[i].chance(token):
            return [*draft[:i], p.draw_residual(q[i], uniform(i + 1, EXTRA_TOKEN))]
    return [*draft, target(len(draft)).draw(uniform(len(draft) + 1, EXTRA_TOKEN))]


def cut_at_end(tokens: Sequence[int], stop: Collection[int], room: int) -> tuple[int, ...]:
    """Keeps tokens up to the first stop token, which stays, and no more than `room`."""
    length = next((i + 1 for i, token in enumerate(tokens) if token in stop), len(tokens))
    return tuple(tokens[: min(length, room)])
