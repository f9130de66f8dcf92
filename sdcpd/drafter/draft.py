"""The tokens for one proposal, while they are being put together."""

from collections.abc import Iterable

from sdcpd.drafter.controller import DraftToken, Source
from sdcpd.protocol import sampling
from sdcpd.protocol.logit_processor import LogitProcessor
from sdcpd.protocol.sampling import SparseRow


class Draft:
    """A draft so far, with what its grammar and its acceptance rule need to know of it.

    `base` is the number of output tokens before it, and `processor` is the session's own.
    """

    def __init__(
        self,
        base: int,
        processor: LogitProcessor | None,
        has_rows: bool,
        steps: Iterable[DraftToken] = (),
    ) -> None:
        self.base = base
        self.steps: list[DraftToken] = []
        self.tokens: tuple[int, ...] = ()
        # A fork of the session's processor, which has followed the draft so far.
        self.processor = processor.fork() if processor else None
        self._session_processor = processor
        self._has_rows = has_rows
        for step in steps:
            self.add(step)

    def add(self, step: DraftToken) -> None:
        self.steps.append(step)
        self.tokens += (step.token,)
        if self.processor:
            self.processor.advance(step.token)

    def cut_to(self, length: int) -> "Draft":
        """Returns a new draft of the first tokens, since a grammar cannot take a token back."""
        return Draft(self.base, self._session_processor, self._has_rows, self.steps[:length])

    def allows(self, token: int) -> bool:
        grammar = self.processor.grammar if self.processor else None
        return grammar is None or grammar.allows(token)

    @property
    def rows(self) -> list[SparseRow]:
        """The distribution that each token was drawn from, which only rule 2 needs."""
        if not self._has_rows:
            return []
        return [step.drawn_from or sampling.certain(step.token) for step in self.steps]

    @property
    def looked_up(self) -> int:
        """A bit for each token that did not come from the model."""
        return sum(1 << i for i, step in enumerate(self.steps) if step.source is not Source.MODEL)

    @property
    def can_replace_last(self) -> bool:
        """Whether a longer token may take the last one's place.

        A token that was drawn under rule 2 has to stand, or its row would not be the truth.
        """
        last = self.steps[-1] if self.steps else None
        return last is not None and last.source is Source.MODEL and last.drawn_from is None
