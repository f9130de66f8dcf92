"""An answer as Responses and Messages send it: blocks, each opened, added to and closed."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from sdcpd.api.answers.answer import Answer, Step
from sdcpd.prompting.formats.stream import Piece
from sdcpd.protocol.messages import Origin


@dataclass
class ContentBlock:
    """One run of text or of reasoning, or one call."""

    index: int
    kind: Literal["text", "reasoning", "call"]
    # A call's name and id. Its content is its arguments.
    name: str = ""
    call_id: str = ""
    content: str = ""
    # Whether the limit on the answer's tokens has ended it.
    is_cut_off: bool = False


class Change(NamedTuple):
    what: Literal["open", "add", "close"]
    block: ContentBlock
    added: str = ""
    # That of the token which released the added text, if changes come by token.
    origin: Origin = Origin.VERIFIER


async def changes(answer: Answer, by_token: bool = False) -> AsyncIterator[Change]:
    """Yields what happens to which block. One block is open at a time.

    What a step adds to a block comes as one change, or with `by_token` as one for each token.
    """
    block: ContentBlock | None = None
    async for step in answer.steps():
        for group, origin in _by_token(step) if by_token else [(step.pieces, Origin.VERIFIER)]:
            # Neighbouring pieces of one kind go out together. Each call has an id of its own.
            for (kind, call_id), pieces in groupby(group, lambda p: (p.kind, p.call_id)):
                text = "".join(piece.text for piece in pieces)
                if kind != "arguments" and (block is None or kind == "call" or kind != block.kind):
                    if block:
                        yield Change("close", block)
                    index = block.index + 1 if block else 0
                    block = ContentBlock(index, kind, text if kind == "call" else "", call_id)
                    yield Change("open", block)
                if block and kind != "call":
                    block.content += text
                    yield Change("add", block, text, origin)
    if block:
        block.is_cut_off = answer.finish_reason == "length"
        yield Change("close", block)


def _by_token(step: Step) -> Iterator[tuple[list[Piece], Origin]]:
    """Yields each token's pieces, and then those that were held back until the answer ended."""
    for token in step.tokens:
        yield token.pieces, token.origin
    yield step.pieces[sum(len(token.pieces) for token in step.tokens) :], Origin.VERIFIER


async def whole_blocks(answer: Answer) -> list[ContentBlock]:
    return [change.block async for change in changes(answer) if change.what == "close"]
