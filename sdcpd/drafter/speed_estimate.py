"""Estimates what a model would gain as a drafter, without a daemon."""

from collections.abc import Callable

from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk
from sdcpd.engine.text.byte_tokenizer import ByteTokenizer
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.models.kv_sizes import MAX_PASS_ROWS
from sdcpd.protocol.speed import LONGEST_DRAFT_WEIGHED, speed_up

OPENINGS = (
    "A refrigerator keeps food cold by",
    "The old ferry had not left the harbour in years, until one morning",
    'def count_words(path):\n    """Return how often each word appears in a file."""\n',
)
SAMPLE_TOKENS = 40


def make_speed_estimator(
    target: LlamaModel, tokenizer: Tokenizer
) -> Callable[[LlamaModel, Tokenizer | None], tuple[float, float]]:
    """Has the target write samples, and returns a function that tries a drafter on them.

    That function gives the drafter's greedy acceptance, and the speed-up that follows from it.
    It takes the drafter's own tokenizer too, if that is not the target's.
    """
    target.time_pass(1)
    pass_us = target.measure_pass_costs(LONGEST_DRAFT_WEIGHED + 1)
    samples = []
    for opening in OPENINGS:
        tokens = tokenizer.encode(opening, False)
        if tokenizer.adds_bos:
            tokens.insert(0, tokenizer.bos)
        num_fed = 0
        for _ in range(SAMPLE_TOKENS):
            (logits,) = target.forward([Chunk(0, num_fed, tokens[num_fed:], 1)])
            num_fed = len(tokens)
            tokens.append(int(logits.argmax()))
        target.truncate(0, 0)
        samples.append(tokens)

    def in_tokens_of(own: Tokenizer, tokens: list[int]) -> tuple[list[int], list[int]]:
        """Encodes the opening and the target's continuation in another vocabulary."""
        opening, written = (
            b"".join(map(tokenizer.piece, part))
            for part in (tokens[:-SAMPLE_TOKENS], tokens[-SAMPLE_TOKENS:])
        )
        encode = ByteTokenizer(own).encode
        bos = [own.bos] if own.adds_bos else []
        return [*bos, *encode(opening)], list(encode(written))

    def estimate(drafter: LlamaModel, own: Tokenizer | None) -> tuple[float, float]:
        num_right = num_own = 0
        for tokens in samples:
            opening, written = tokens[:-SAMPLE_TOKENS], tokens[-SAMPLE_TOKENS:]
            if own:
                opening, written = in_tokens_of(own, tokens)
            num_own += len(written)
            written = written[: max(0, min(drafter.capacity, MAX_PASS_ROWS) - len(opening))]
            if not (opening and written):
                continue
            known = drafter.vocabulary_size
            readable = [token if token < known else 0 for token in opening + written[:-1]]
            (logits,) = drafter.forward([Chunk(0, 0, readable, len(written), text=opening)])
            drafter.truncate(0, 0)
            num_right += int((logits.argmax(axis=1) == written).sum())
        # One of the target's tokens takes this many steps, all of which have to be right.
        num_steps = max(1, num_own) / (SAMPLE_TOKENS * len(samples))
        acceptance = (num_right / max(1, num_own)) ** num_steps
        step_s = min(drafter.time_pass(1) for _ in range(5))
        return acceptance, speed_up(acceptance, num_steps * step_s, pass_us)

    return estimate
