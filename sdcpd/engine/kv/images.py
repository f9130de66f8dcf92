"""The images in one session's prompt, and the rows of the one that is being computed."""

import bisect
from collections.abc import Awaitable, Callable, Iterable, Sequence

from sdcpd.engine.model import ImageRows, Rows
from sdcpd.protocol.messages import ImageSpan


class SessionImages:
    """Holds one tile's rows at a time, and asks for none whose KV the session already has."""

    def __init__(
        self, spans: Sequence[ImageSpan], fetch_rows: Callable[[ImageSpan], Awaitable[Rows]]
    ) -> None:
        self.spans = spans
        self.fetched: ImageRows | None = None
        self._known = frozenset(spans)
        self._fetch_rows = fetch_rows

    def next_span(self, index: int) -> ImageSpan | None:
        """Returns the span that holds the token at `index`, or else the first after it."""
        if index >= self.spans[-1].end:
            return None
        return self.spans[bisect.bisect_right(self.spans, index, key=lambda span: span.end)]

    def first_foreign(self, held: Iterable[ImageSpan]) -> ImageSpan | None:
        """Returns the first of a sequence's spans that is not this session's too."""
        return next((span for span in held if span not in self._known), None)

    async def fetch(self, span: ImageSpan) -> None:
        self.release()
        self.fetched = ImageRows(span, await self._fetch_rows(span))

    def release(self) -> None:
        self.fetched = None
