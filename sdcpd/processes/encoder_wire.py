"""What passes between `serve` and an encoder's worker.

Each message is MessagePack, after its length. `serve` sends an EncoderWorkerPlan, and the worker
answers with nil once it has loaded the model. Then each list of calls gets a list of replies.
"""

import struct

import msgspec
from msgspec import Struct

from sdcpd.models.identity import ModelFile

LENGTH = struct.Struct("!I")
# The worker computes this many tokens, or else one input, before another request gets its turn.
SLICE_TOKENS = 512
# Processor time for tokenising one slice. After that the worker ends by SIGPROF.
TOKENISING_LIMIT_S = 10.0
# Only so much of a text is tokenised. Real text fills the context several times over with it.
MIN_READ_CHARACTERS = 100_000
READ_CHARACTERS_PER_TOKEN = 16
TOKEN_BYTES = 4


class EncoderWorkerPlan(Struct, frozen=True):
    name: str
    file: ModelFile
    threads: int
    kernels: str
    gpu_layers: int
    context: int
    log_level: str
    # The descriptor of the CoreShare, which the worker inherits.
    core_share: int | None
    tokenising_limit_s: float


class GivenTokens(Struct, frozen=True, array_like=True):
    """Ids that a client sent, as 32-bit integers."""

    tokens: bytes


class TokenisedInput(Struct, frozen=True, array_like=True):
    """One input that fits the context. `tokens` are 32-bit integers."""

    tokens: bytes
    second_start: int

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class Tokenise(Struct, frozen=True, tag=True):
    """Tokenises and checks some of a request's inputs."""

    inputs: list[str | GivenTokens]
    # With a query, the inputs are documents.
    query: str | None
    # Where the first of them stands in its request.
    first_index: int
    limit: int
    truncates: bool
    # These are all of the request's inputs, so if they make one slice it is computed at once.
    is_whole: bool


class Compute(Struct, frozen=True, tag=True):
    inputs: list[TokenisedInput]


class Refusal(Struct, frozen=True):
    message: str
    param: str | None
    status: int
    code: str | None


class EncoderReply(Struct):
    inputs: list[TokenisedInput] = []
    # If they were computed, a row of 32-bit floats for each input.
    outputs: bytes = b""
    refusal: Refusal | None = None


EncoderCall = Tokenise | Compute


def framed(message: object) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data


def max_read_characters(context: int) -> int:
    return max(MIN_READ_CHARACTERS, READ_CHARACTERS_PER_TOKEN * context)
