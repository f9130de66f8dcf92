"""From a request to a session contract."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from sdcpd.protocol.images import pass_rows_for, text_of
from sdcpd.protocol.ladder import M_MAX
from sdcpd.protocol.messages import (
    Action,
    Contract,
    FixedDraft,
    ImageSpan,
    LogitOptions,
    Rule,
    Sampling,
)
from sdcpd.protocol.records import LogHeader
from sdcpd.protocol.sampling import is_greedy

# The length of a draft is really decided by the drafter's Controller. The ladder is a safety net
# for a drafter that is useless and does not know it, so it is set to fire seldom: even at an
# acceptance of 0.4, this many misses in a row come once in a thousand rounds.
LOW_ROUNDS = 12
SELF_DECODE_TOKENS = 32


@dataclass(frozen=True)
class Target:
    digest: bytes
    tokenizer_digest: bytes
    vocabulary_size: int


class PromptImages(Protocol):
    """The images in a prompt. For as long as its session runs, their rows can be had again."""

    spans: tuple[ImageSpan, ...]

    async def piece_of_rows(self, span: ImageSpan, piece: int) -> bytes:
        """Returns one piece of a tile's rows, which may take long. Raises Problem."""


@dataclass(frozen=True)
class Job:
    """What the front end asks the router to generate."""

    prompt: tuple[int, ...]
    max_new: int
    stop: tuple[int, ...]
    sampling: Sampling
    # None to share nothing with other sessions, and leave nothing for them.
    scope: bytes | None
    speculative: bool = True
    fixed_draft: FixedDraft | None = None
    prediction: tuple[int, ...] = ()
    logit_options: LogitOptions | None = None
    images: PromptImages | None = None

    @property
    def spans(self) -> tuple[ImageSpan, ...]:
        return self.images.spans if self.images else ()

    @property
    def image_rows(self) -> int:
        """The `x_image_rows` that a worker needs for it."""
        return pass_rows_for(self.spans)


def why_not_resumable(header: LogHeader, job: Job, target: Target) -> str | None:
    """Tells the client why a session cannot go on as this job, or returns None if it can."""
    contract = header.contract
    if (contract.target, contract.tokenizer) != (target.digest, target.tokenizer_digest):
        return "The model has changed since this answer began."
    # Only the job has the images' rows, and says where they lie.
    if header.prompt != job.prompt and len(text_of(header.prompt)) < len(header.prompt):
        return "The model reads this prompt or its images differently since this answer began."
    return None


def as_begun(job: Job, header: LogHeader) -> Job:
    """Returns the job with all that decides its output taken from the session's header."""
    contract = header.contract
    return dataclasses.replace(
        job,
        prompt=header.prompt,
        max_new=contract.max_new,
        stop=contract.stop,
        sampling=contract.sampling or Sampling(),
        scope=contract.scope,
        logit_options=header.shaping,
        images=job.images if job.prompt == header.prompt else None,
    )


def choose_rule(job: Job, forced: Rule | None) -> Rule:
    profile = job.sampling
    if job.logit_options:
        return Rule.KEYED  # a verifier that would ignore the options refuses this rule
    if forced:
        return forced
    if is_greedy(profile):
        return Rule.GREEDY
    # Under rule 2 a seed would not fix the text, which also depends on where rounds end.
    return Rule.SAMPLED if profile.seed is None else Rule.KEYED


def make_contract(
    job: Job, target: Target, rule: Rule, can_switch: bool, spare_seed: int
) -> Contract:
    profile = job.sampling
    if rule == Rule.KEYED and profile.seed is None:
        profile = replace(profile, seed=spare_seed)
    # Enough self-decoding to finish the answer, so that no drafter can make the ladder run out.
    periods = math.ceil(job.max_new / SELF_DECODE_TOKENS)
    fallback = [Action.REDUCE, Action.SWITCH] if can_switch else [Action.REDUCE]
    fallback += [Action.SELF_DECODE] * periods
    return Contract(
        target=target.digest,
        tokenizer=target.tokenizer_digest,
        rule=int(rule),
        sampling=profile,
        m_max=M_MAX,
        max_new=job.max_new,
        stop=job.stop,
        low_rounds=LOW_ROUNDS,
        fallback=tuple(map(int, fallback)),
        self_load=100,
        self_max=SELF_DECODE_TOKENS,
        scope=job.scope,
    )
