"""The one request type that every API is translated into."""

from dataclasses import dataclass

from sdcpd.protocol.messages import Sampling


@dataclass(frozen=True)
class ChatMessage:
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    messages: tuple[ChatMessage, ...]


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Chat | str | tuple[int, ...]
    sampling: Sampling
    # None means all the room that the context has left.
    max_tokens: int | None = None
    stop_strings: tuple[str, ...] = ()
    speculative: bool = True
    uses_cache: bool = True
