"""An answer as Responses and Messages send it: blocks, each opened, added to and closed."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from sdcpd.api.answers.answer import Answer


@dataclass
class ContentBlock:
    """One run of text or of reasoning, or one call."""

    index: int
    kind: Literal["text", "reasoning", "call"]
    # A call's name and id. Its content is its arguments.
    name: str = ""
    call_id: str = ""
    content: str = ""


Change = tuple[Literal["open", "add", "close"], ContentBlock, str]


async def changes(answer: Answer) -> AsyncIterator[Change]:
    """Yields what happens to which block, with the text added. One block is open at a time."""
    block: ContentBlock | None = None
    async for step in answer.steps():
        # Neighbouring pieces of one kind go out together. Each call has an id of its own.
        for (kind, call_id), pieces in groupby(step.pieces, lambda p: (p.kind, p.call_id)):
            text = "".join(piece.text for piece in pieces)
            if kind != "arguments" and (block is None or kind == "call" or kind != block.kind):
                if block:
                    yield "close", block, ""
                index = block.index + 1 if block else 0
                block = ContentBlock(index, kind, text if kind == "call" else "", call_id)
                yield "open", block, ""
            if block and kind != "call":
                block.content += text
                yield "add", block, text
    if block:
        yield "close", block, ""


async def whole_blocks(answer: Answer) -> list[ContentBlock]:
    return [block async for change, block, _ in changes(answer) if change == "close"]
