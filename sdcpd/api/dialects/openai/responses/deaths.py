"""Keeps a background response that kills the daemon from being resumed for ever."""

from sdcpd.api.dialects.openai.responses.journal import Journal
from sdcpd.api_errors import ApiError
from sdcpd.response_store.file_format import Kind, Record

# A response is given up once the daemon has died this often while working on it, with no new
# event in between. Any number of deaths that it makes progress through cost it nothing.
MAX_DEATHS = 2


class DeathCount:
    """The deaths of the daemon that count against a response.

    A daemon that dies can write nothing, so the file counts a death in advance, for as long as the
    response would get the blame.
    """

    def __init__(self, journal: Journal, count: int) -> None:
        self._journal = journal
        self._count = self._in_file = count
        self.is_cleared = False

    def check(self) -> None:
        if self._count >= MAX_DEATHS:
            raise ApiError(
                f"The daemon died {MAX_DEATHS} times while it worked on this response, which got "
                "no further.",
                status=500,
            )

    def suspect(self) -> None:
        """Makes a death count from now on, unless the response has been cleared."""
        if not self.is_cleared:
            self._write(self._count + 1)

    def excuse(self) -> None:
        """Makes a death not count, as while the response only waits."""
        self._write(self._count)

    def clear(self) -> None:
        """Forgets the earlier deaths, and counts none of this daemon's."""
        self._count, self.is_cleared = 0, True
        self._write(0)

    def _write(self, count: int) -> None:
        if count != self._in_file:
            self._in_file = count
            self._journal.write(Record(Kind.DEATHS, b"%d" % count))
