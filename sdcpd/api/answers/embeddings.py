"""What the routes need from a model that embeds or reranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sdcpd.models.identity import ModelKind

# The most texts to embed, or documents to rank, in one request. It is OpenAI's limit too.
MAX_INPUTS = 2048

# A text, or token ids that fit in 32 bits. The model gets those as they are, with nothing added.
Input = str | Sequence[int]


@dataclass(frozen=True)
class Embeddings:
    # One row of length 1 for each input.
    vectors: NDArray[np.float32]
    num_tokens: int


@dataclass(frozen=True)
class Scores:
    # One for each document, in their order. They are on the model's own scale, and more is better.
    scores: NDArray[np.float32]
    num_tokens: int


class Encoder(Protocol):
    """A loaded model that embeds or reranks. Its methods raise ApiError, and stop if cancelled.

    An input may have as many tokens as the context, or `max_tokens` if that is less. With
    `truncates` a longer one loses its end, and otherwise it is refused.
    """

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> ModelKind: ...

    async def embed(
        self, inputs: Sequence[Input], truncates: bool, max_tokens: int | None = None
    ) -> Embeddings: ...

    async def rerank(
        self, query: str, documents: Sequence[str], truncates: bool, max_tokens: int | None = None
    ) -> Scores: ...
