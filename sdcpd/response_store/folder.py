"""The folder of stored responses: one file for each, within a budget and a lifetime."""

import contextlib
import logging
import os
import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sdcpd.config.settings import Config
from sdcpd.protocol.records import LogHeader
from sdcpd.response_store.file_format import Contents, Kind, Record, read_contents, read_session

FOLDER = "responses.v1"
# A file counts as at least this much, which bounds their number: 65,536 in the default budget.
MIN_COUNTED_BYTES = 16 << 10
_UNFINISHED = ".unfinished"
_NAME = re.compile(rf"([0-9a-f]{{32}})-([0-9a-f]{{24}})({re.escape(_UNFINISHED)})?")

log = logging.getLogger(__name__)


class Key(NamedTuple):
    """Names a response, in hexadecimal. Nobody but its owner can find it by its id."""

    owner: str
    id: str


class NotStored(Exception):
    """A response could not be written. The message says why."""


@dataclass
class _Entry:
    num_bytes: int
    last_used: float
    is_finished: bool

    @property
    def counted_bytes(self) -> int:
        return max(self.num_bytes, MIN_COUNTED_BYTES)


class ResponseFolder:
    """Knows every file's size and age. Its methods block, and must be called one at a time.

    A record that has been written is with the operating system, so it outlives this process.
    Nothing waits for the disk. No fault of a file or of the folder costs more than those responses.
    """

    def __init__(self, config: Callable[[], Config]) -> None:
        """`config` gives the settings that are in force, which a reload may change."""
        self._config = config
        self._folder = config().state_path / FOLDER
        # Each owner's responses by id, the one that was used longest ago first.
        self._entries: defaultdict[str, dict[str, _Entry]] = defaultdict(dict)
        self._bytes_of: Counter[str] = Counter()
        self._unfinished_bytes = 0

    def scan(self) -> None:
        """Finds the files that earlier daemons left, and deletes the expired ones."""
        found = []
        with _logging_failure("cannot be listed"), contextlib.suppress(FileNotFoundError):
            for path in self._folder.iterdir():
                if name := _NAME.fullmatch(path.name):
                    stat = path.lstat()
                    entry = _Entry(stat.st_size, stat.st_mtime, not name[3])
                    found.append((Key(name[1], name[2]), entry))
        for key, entry in sorted(found, key=lambda each: each[1].last_used):
            self._set(key, entry)
            if self._has_expired(entry):
                self.delete(key)

    def _path(self, key: Key, is_finished: bool) -> Path:
        return self._folder / f"{key.owner}-{key.id}{'' if is_finished else _UNFINISHED}"

    def _entry(self, key: Key) -> _Entry | None:
        return self._entries.get(key.owner, {}).get(key.id)

    def _set(self, key: Key, entry: _Entry | None) -> None:
        if old := self._entries[key.owner].pop(key.id, None):
            self._bytes_of[key.owner] -= old.counted_bytes
            self._unfinished_bytes -= 0 if old.is_finished else old.counted_bytes
        if entry:
            self._entries[key.owner][key.id] = entry
            self._bytes_of[key.owner] += entry.counted_bytes
            self._unfinished_bytes += 0 if entry.is_finished else entry.counted_bytes

    def _keys(self, is_finished: bool) -> list[Key]:
        return [
            Key(owner, id)
            for owner, entries in self._entries.items()
            for id, entry in entries.items()
            if entry.is_finished == is_finished
        ]

    def _has_expired(self, entry: _Entry) -> bool:
        # A clock that was set back must not keep a response for as long as it went back.
        return abs(time.time() - entry.last_used) >= 3600 * self._config().response_hours

    def append(self, key: Key, records: Sequence[Record]) -> None:
        """Adds records to a response, which the first call creates. Raises NotStored.

        After a failure, the same records may be given again, with more behind them.
        """
        entry = self._entry(key)
        start = entry.num_bytes if entry else 0
        end = start + sum(record.num_bytes for record in records)
        grown = _Entry(end, time.time(), is_finished=records[-1].kind is Kind.RESPONSE)
        if entry is None:
            if self._unfinished_bytes + grown.counted_bytes > self._config().response_disk:
                raise NotStored("it does not fit into `response_disk`")
            self._make_room(grown.counted_bytes)
        path = self._path(key, is_finished=False)
        try:
            if entry is None:
                self._folder.mkdir(mode=0o700, exist_ok=True)
            flags = os.O_WRONLY if entry else os.O_WRONLY | os.O_CREAT
            with open(os.open(path, flags, 0o600), "wb") as file:
                file.truncate(file.seek(start))
                for record in records:
                    record.write_to(file)
            if grown.is_finished:
                path.rename(self._path(key, is_finished=True))
        except OSError as error:
            if entry is None:
                with contextlib.suppress(OSError):
                    path.unlink()
            raise NotStored(str(error)) from None
        self._set(key, grown)

    def _make_room(self, num_bytes: int) -> None:
        """Deletes finished responses until so many more bytes fit, or none is left.

        The owner who holds most loses the oldest, so that no client can push out all the others'.
        """
        budget = self._config().response_disk
        while self._bytes_of.total() + num_bytes > budget:
            finished = (
                Key(owner, id)
                for owner, _ in self._bytes_of.most_common()
                for id, entry in self._entries[owner].items()
                if entry.is_finished
            )
            if (oldest := next(finished, None)) is None:
                return
            self.delete(oldest)

    def read(self, key: Key, wanted: Container[Kind]) -> Contents | None:
        """Returns a finished response with the wanted records, or None. Raises OSError."""
        entry = self._entry(key)
        if entry is None or not entry.is_finished or self._has_expired(entry):
            return None
        kinds = {kind for kind in Kind if kind in wanted} | {Kind.RESPONSE}
        with contextlib.suppress(FileNotFoundError):
            contents = read_contents(self._path(key, is_finished=True), kinds)
            if contents.response:
                return contents
        self._delete_damaged(key)
        return None

    def unfinished(self) -> dict[Key, Contents]:
        """Reads the background responses that an earlier daemon left, for this one to append to."""
        found = {}
        for key in self._keys(is_finished=False):
            path = self._path(key, is_finished=False)
            with _logging_failure("cannot be read"):
                contents, last_used = read_contents(path), path.stat().st_mtime
                self._set(key, _Entry(contents.num_bytes, last_used, is_finished=False))
                if contents.response:  # The daemon died just before it gave the file its name.
                    path.rename(self._path(key, is_finished=True))
                    self._set(key, _Entry(contents.num_bytes, last_used, is_finished=True))
                elif contents.events:
                    found[key] = contents
                else:
                    self._delete_damaged(key)
        return found

    def unfinished_sessions(self) -> list[LogHeader]:
        """Lists the sessions whose commit logs are still needed."""
        sessions = []
        for key in self._keys(is_finished=False):
            with contextlib.suppress(OSError):
                if session := read_session(self._path(key, is_finished=False)):
                    sessions.append(session)
        return sessions

    def renew(self, key: Key) -> None:
        """Begins a finished response's lifetime again."""
        if (entry := self._entry(key)) and entry.is_finished:
            with contextlib.suppress(OSError):
                os.utime(self._path(key, is_finished=True))
            self._set(key, _Entry(entry.num_bytes, time.time(), is_finished=True))

    def delete(self, key: Key) -> bool:
        """Deletes a response, and says whether there was one."""
        if entry := self._entry(key):
            self._set(key, None)
            with _logging_failure("cannot be deleted"):
                self._path(key, entry.is_finished).unlink(missing_ok=True)
        return entry is not None

    def _delete_damaged(self, key: Key) -> None:
        log.warning("The stored response resp_%s was damaged, and has been deleted.", key.id)
        self.delete(key)

    def collect(self) -> None:
        """Deletes the finished responses that have expired, or that are over the budget."""
        for key in self._keys(is_finished=True):
            if self._has_expired(self._entries[key.owner][key.id]):
                self.delete(key)
        self._make_room(0)

    def clear(self) -> None:
        """Deletes every finished response. Raises OSError."""
        for key in self._keys(is_finished=True):
            self._path(key, is_finished=True).unlink(missing_ok=True)
            self._set(key, None)


def wipe_responses(state: Path) -> None:
    """Deletes all the responses of a daemon that is not running. Raises OSError."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(state / FOLDER)


@contextlib.contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("Stored responses %s: %s", what, error)
