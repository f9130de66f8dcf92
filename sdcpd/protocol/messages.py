"""The messages of section 5.2. Members that start with `x_` are our extensions."""

from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

MAX_DRAFT_TOKENS = 64
MAX_LIST_LENGTH = 1 << 20
MAX_CAVEATS = 16
MAX_ALTERNATIVES = 20
MAX_BREAKER_TAIL_TOKENS = 20
# Rises whenever LogitOptions gains a member, which an earlier verifier would ignore.
OPTIONS_REVISION = 1
# A bias that rules a token out.
BAN = -1e30

Uint32 = Annotated[int, Meta(ge=0, lt=1 << 32)]
Positive = Annotated[int, Meta(ge=1, lt=1 << 32)]
Uint = Annotated[int, Meta(ge=0)]
Percent = Annotated[int, Meta(ge=0, le=100)]
Milli = Annotated[int, Meta(ge=0, le=1000)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)]
Hash = Annotated[bytes, Meta(min_length=32, max_length=32)]
Id = Annotated[bytes, Meta(min_length=16, max_length=16)]
Uri = Annotated[str, Meta(max_length=1024)]
Tokens = Annotated[tuple[Uint32, ...], Meta(max_length=MAX_LIST_LENGTH)]
# Microseconds for a forward pass of 1, 2, 3... rows.
PassTimes = Annotated[tuple[Positive, ...], Meta(min_length=2, max_length=MAX_DRAFT_TOKENS + 1)]


class Rule(IntEnum):
    GREEDY = 1
    SAMPLED = 2
    KEYED = 192


class Action(IntEnum):
    CONTINUE = 0
    REDUCE = 1
    SWITCH = 2
    SELF_DECODE = 3
    FINISH = 4
    FAIL = 5


class Phase(IntEnum):
    WAITING = 0
    DRAFTING = 1
    SELF_DECODING = 2
    FINISHED = 3
    FAILED = 4


class Origin(IntEnum):
    """Where a committed token came from."""

    VERIFIER = 0
    DRAFT = 1
    LOOKUP = 2


class StatusRole(IntEnum):
    DRAFTER = 1
    VERIFIER = 2


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base of all messages. An absent member is None, so a contract re-encodes as it came."""


class Sampling(Message, frozen=True, kw_only=True):
    temperature_milli: Uint | None = None
    top_k: Uint | None = None
    top_p_milli: Milli | None = None
    seed: Uint | None = None


class Breaker(Message, frozen=True, kw_only=True):
    """Sequences that no repetition reaches across: any one of `heads`, and then `tail`."""

    heads: Tokens
    tail: Annotated[tuple[Uint32, ...], Meta(max_length=MAX_BREAKER_TAIL_TOKENS)] = ()


class Dry(Message, frozen=True, kw_only=True):
    """Our extension: the settings of the DRY penalty. See dry.py."""

    multiplier: Annotated[float, Meta(gt=0, le=100)]
    base: Annotated[float, Meta(ge=1, le=100)] = 1.75
    allowed_length: Uint32 = 2
    # It looks at this many of the last tokens, the prompt's included.
    window: Annotated[int, Meta(ge=1, le=MAX_LIST_LENGTH)] = 64
    breakers: Annotated[tuple[Breaker, ...], Meta(max_length=MAX_LIST_LENGTH)] = ()


class Xtc(Message, frozen=True, kw_only=True):
    """Our extension: the settings of XTC, which leaves out the likeliest tokens by chance."""

    probability: Share
    threshold: Share = 0.1


class LogitOptions(Message, frozen=True, kw_only=True):
    """Our extension, for rule 192: what a request asks for that a contract cannot hold."""

    bias: tuple[tuple[Uint32, Annotated[float, Meta(ge=BAN, le=100)]], ...] = ()
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    # Over the last `repeat_window` tokens, the prompt's included.
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    repeat_window: Uint32 = 64
    min_p: Share = 0.0
    # In llguidance's Lark syntax.
    grammar: str | None = None
    # Asks for each token's log-probability, with this many alternatives.
    top_logprobs: Alternatives | None = None
    # The members from here on came with revision 1. This asks the same of the prompt's tokens.
    prompt_logprobs: Alternatives | None = None
    # The contract's stop tokens are banned until the output is this long.
    min_tokens: Uint32 = 0
    dry: Dry | None = None
    typical_p: Share = 1.0
    xtc: Xtc | None = None

    @property
    def revision(self) -> int:
        """The `x_options_revision` that a verifier needs for these."""
        samples_anew = self.min_tokens or self.dry or self.typical_p < 1 or self.xtc
        return 1 if samples_anew or self.prompt_logprobs is not None else 0


class FixedDraft(Message, frozen=True, kw_only=True):
    """Our extension: has a drafter draft this many tokens from one source, whatever they cost."""

    source: Literal["model", "lookup"]
    length: Annotated[int, Meta(ge=1, le=MAX_DRAFT_TOKENS)]


class ImageSpan(Message, frozen=True, kw_only=True):
    """Our extension: a run of a prompt's ids that stands for the rows of one tile of an image."""

    # A hash of all that the rows depend on.
    name: Hash
    start: Uint32
    num_rows: Annotated[int, Meta(ge=1, le=MAX_LIST_LENGTH)]
    # With M-RoPE, the width of the grid in which the rows lie. Otherwise each takes one position.
    columns: Positive | None = None
    # If not, each row attends to the later ones too, so all must be in one pass.
    is_causal: bool = True

    @property
    def end(self) -> int:
        return self.start + self.num_rows

    @property
    def num_positions(self) -> int:
        """How many positions after its start the text goes on."""
        columns = self.columns or 1
        return max(columns, -(-self.num_rows // columns))


class Logprob(Message, frozen=True, kw_only=True):
    value: float
    top: tuple[tuple[Uint32, float], ...] = ()


class Contract(Message, frozen=True, kw_only=True):
    target: Hash
    tokenizer: Hash
    drafters: Annotated[tuple[Hash, ...], Meta(min_length=1)] | None = None
    rule: Uint
    sampling: Sampling | None = None
    m_max: Annotated[int, Meta(ge=1, le=MAX_DRAFT_TOKENS)]
    max_new: Positive
    stop: Tokens
    low_rounds: Positive
    low_ratio: Percent | None = None
    fallback: Annotated[tuple[Uint, ...], Meta(min_length=1, max_length=MAX_LIST_LENGTH)]
    self_load: Percent | None = None
    self_max: Positive | None = None
    scope: Id | None = None

    def __post_init__(self) -> None:
        steps = {Action.REDUCE, Action.SWITCH, Action.SELF_DECODE, Action.FAIL}
        if not steps.issuperset(self.fallback):
            raise ValueError("fallback may hold only reduce, switch, self_decode and fail")
        if self.rule not in set(Rule):
            raise ValueError(f"acceptance rule {self.rule} is not supported")
        if self.rule == Rule.KEYED and (self.sampling is None or self.sampling.seed is None):
            raise ValueError("rule 192 needs a seed")


class Resume(Message, frozen=True, kw_only=True):
    round: Uint32
    committed: Uint32
    digest: Hash
    committed_tokens: Uri
    target_kv: Uri | None = None


class SessionOpen(Message, frozen=True, kw_only=True):
    session: Id
    epoch: Positive
    contract: Contract
    prompt: Tokens | Uri
    prompt_kv: Uri | None = None
    commit_log: Uri
    resume: Resume | None = None
    x_shaping: LogitOptions | None = None
    # Whether the commit log takes several records in one append.
    x_groups: bool = False
    x_images: Annotated[tuple[ImageSpan, ...], Meta(max_length=MAX_LIST_LENGTH)] = ()
    # A limit below the contract's, for a session that is resumed in a smaller context.
    x_max_new: Positive | None = None


class Counts(Message, frozen=True, kw_only=True):
    cached: Uint32 = 0
    drafted: Uint32 = 0
    accepted: Uint32 = 0


class SessionState(Message, frozen=True, kw_only=True):
    session: Id
    epoch: Uint32
    round: Uint32
    committed: Uint32
    digest: Hash
    state: Uint | None = None
    # A Phase. The spec gives `state` no values, so only this copy is acted on.
    x_state: Uint | None = None
    # Whether the verifier is working on the session right now.
    x_busy: bool | None = None
    # In the answer to a SelfDecode: the output from its round onwards.
    x_tokens: Tokens | None = None
    x_load: Percent | None = None
    # In an early one: the microseconds that the decoding took. The rest is the exchange's.
    x_decode_us: Uint | None = None
    # In the answer to a SessionOpen.
    x_counts: Counts | None = None


class Assignment(Message, frozen=True, kw_only=True):
    session: Id
    epoch: Uint32
    contract: Contract
    verifier: Uri
    drafter: Uri
    prompt: Tokens | Uri
    round: Uint32
    sampling: Sampling | None = None
    committed: Uint32
    digest: Hash
    committed_tokens: Uri | None = None
    m_init: Uint
    # Rises with each assignment of a session, so that a delayed one cannot undo a later one.
    x_seq: Uint32 | None = None
    # The target's number of logits, which is the width of a draft row.
    x_vocab: Annotated[int, Meta(ge=1, le=MAX_LIST_LENGTH)] | None = None
    x_pass_us: PassTimes | None = None
    # The number of sessions that make the verifier's load 100.
    x_sessions: Positive | None = None
    # What the client expects the output to be, for lookup.
    x_prediction: Tokens | None = None
    x_shaping: LogitOptions | None = None
    x_fixed_draft: FixedDraft | None = None
    # A copy of the verifier's, so that the drafter has the same sign of its extensions.
    x_boot: Id | None = None


class Totals(Message, frozen=True, kw_only=True):
    accepted: Uint
    self_decoded: Uint
    stale_bases: Uint
    # Verdicts for drafts of 1, 2, 3... tokens, and with action 0, 1, 2...
    draft_lengths: Annotated[tuple[Uint, ...], Meta(max_length=MAX_DRAFT_TOKENS)]
    actions: Annotated[tuple[Uint, ...], Meta(max_length=256)]


class Status(Message, frozen=True, kw_only=True):
    instance: Uri
    role: StatusRole
    load: Percent
    queue: Uint
    accept_milli: Milli | None = None
    cache_mbps: Uint | None = None
    ttl_ms: Uint
    # The one sign that a peer has sdcpd's extensions: the extra routes, rule 192, quiet polls,
    # `x_early` and `x_rows`. It is new with every start, which reveals a restart before `ttl_ms`.
    x_boot: Id | None = None
    x_pid: Uint32 | None = None
    x_name: Uri | None = None
    x_model: Hash | None = None
    x_tokenizer: Hash | None = None
    x_kernels: Uri | None = None
    # Whether a position's logits are the same bits in any batch.
    x_exact: bool | None = None
    x_why_inexact: Uri | None = None
    # A sentence for each way in which its model is served less well than others are.
    x_caveats: Annotated[tuple[Uri, ...], Meta(max_length=MAX_CAVEATS)] = ()
    x_context: Uint32 | None = None
    # If it takes prompts with images, the most rows that a tile which is not causal may have.
    x_image_rows: Uint32 = 0
    # The KV fingerprint: a hash of all that its KV depends on. Absent if it saves none.
    x_binding: Hash | None = None
    # The tokens in its own KV memory, and the sessions that have reused some.
    x_live_tokens: Uint | None = None
    x_live_hits: Uint | None = None
    # Verifiers: what a pass costs, and whether the model's state can be cut back after a draft.
    x_pass_us: PassTimes | None = None
    x_sessions: Positive | None = None
    x_takes_drafts: bool | None = None
    # Verifiers: the OPTIONS_REVISION that it knows.
    x_options_revision: Uint32 = 0
    # Verifiers: passes so far that served more than one session.
    x_shared_passes: Uint | None = None
    x_totals: Totals | None = None
    # Drafters: sessions whose next proposal is being computed.
    x_drafting: tuple[Id, ...] | None = None
    # Drafters with a model: what one of its tokens costs, and how often one is accepted.
    x_step_us: Uint | None = None
    x_alpha_milli: Milli | None = None
    # Drafters with a model: whether it also serves a target that has another tokenizer.
    x_translates: bool | None = None
    # How long the current forward pass has been running, and all passes so far.
    x_pass_ms: Uint | None = None
    x_model_ms: Uint | None = None


class Proposal(Message, frozen=True, kw_only=True):
    session: Id
    epoch: Uint32
    round: Uint32
    drafter: Uri
    base: Uint32
    base_digest: Hash
    tokens: Annotated[tuple[Uint32, ...], Meta(min_length=1, max_length=MAX_LIST_LENGTH)]
    q_rows: Uri | None = None
    draft_kv: Uri | None = None
    status: Status
    # Bit i is set if token i came from lookup or a grammar, and not from the model.
    x_looked_up: Uint | None = None
    # For each token, the ids that it was drawn from and then their weights. See draft_rows.py.
    x_rows: Annotated[tuple[bytes, ...], Meta(max_length=MAX_LIST_LENGTH)] | None = None
    # The verdict may come before its record is in the log, since its tokens go to no client.
    x_early: bool = False


class Verdict(Message, frozen=True, kw_only=True):
    session: Id
    epoch: Uint32
    round: Uint32
    accepted: Uint32
    emitted: Tokens
    committed: Uint32
    digest: Hash
    action: Uint
    m_cap: Uint
    low: Uint
    load: Percent
    # Which proposal this verdict answered; a replay may answer another drafter's.
    x_proposal: Hash | None = None
    # The profile for the next round, once a policy has changed it.
    x_sampling: Sampling | None = None


class Output(Message, frozen=True, kw_only=True):
    session: Id
    epoch: Uint32
    start: Uint32 = field(name="from")
    tokens: Tokens
    final: bool
    finish: Uint | None = None
    x_reason: str | None = None
    x_counts: Counts | None = None
    # One for each token.
    x_origins: bytes | None = None
    x_logprobs: tuple[Logprob, ...] | None = None


class Event(Message, frozen=True, kw_only=True):
    session: Id
    epoch: Uint32
    kind: Uint
    committed: Uint32
    digest: Hash
    # The assignment that this event ended.
    x_seq: Uint32 | None = None


class Policy(Message, frozen=True, kw_only=True):
    session: Id
    from_round: Positive
    sampling: Sampling
    x_epoch: Uint32 | None = None


class SelfDecode(Message, frozen=True, kw_only=True):
    """Our extension: asks the verifier for up to `count` tokens without drafts, from `round`."""

    epoch: Uint32
    round: Positive
    count: Annotated[int, Meta(ge=1, le=1024)]
    # A round may go on decoding for this long, and commit all those tokens in one record.
    round_ms: Annotated[int, Meta(ge=0, le=1000)] = 0
    # From a drafter: asks for one round only, whose answer may precede its record in the log.
    early: bool = False
