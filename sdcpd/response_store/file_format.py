"""How one stored response is laid out in its file.

Format 1 is a series of records, to which more are only ever appended. Each has one letter for its
kind, the length of its payload and the CRC-32 of letter and payload as big-endian uint32, and the
payload.
"""

import json
import os
import struct
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sdcpd.protocol import codec
from sdcpd.protocol.problems import Problem
from sdcpd.protocol.records import LogHeader

_FRAME = struct.Struct(">cII")


class Kind(Enum):
    # The body as JSON, with the items to which it referred written out.
    REQUEST = b"R"
    # The response as JSON, once it has ended. No record follows it.
    RESPONSE = b"F"
    # The others are only for background responses. This is the cache scope of its session.
    SCOPE = b"C"
    # One event as JSON. It is written before any client is sent it.
    EVENT = b"E"
    # The header of its session's commit log, as CBOR.
    SESSION = b"S"
    # In decimal, the deaths of the daemon that count against it if this is the last such record.
    DEATHS = b"D"


class Record(NamedTuple):
    kind: Kind
    payload: bytes

    @classmethod
    def of_json(cls, kind: Kind, value: object) -> "Record":
        return cls(kind, json.dumps(value).encode())

    @property
    def num_bytes(self) -> int:
        return _FRAME.size + len(self.payload)

    def write_to(self, file: BinaryIO) -> None:
        letter = self.kind.value
        file.write(_FRAME.pack(letter, len(self.payload), _checksum(letter, self.payload)))
        file.write(self.payload)


@dataclass
class Contents:
    """What a file's records say, up to the first that is cut off or damaged."""

    request: bytes = b""
    response: bytes = b""
    scope: bytes = b""
    events: list[dict[str, Any]] = field(default_factory=list)
    session: LogHeader | None = None
    num_deaths: int = 0
    # The length of the sound records.
    num_bytes: int = 0

    def take(self, record: Record) -> None:
        match record.kind:
            case Kind.REQUEST:
                self.request = record.payload
            case Kind.RESPONSE:
                self.response = record.payload
            case Kind.SCOPE:
                self.scope = record.payload
            case Kind.EVENT:
                self.events.append(json.loads(record.payload))
            case Kind.SESSION:
                self.session = _header_in(record)
            case Kind.DEATHS:
                self.num_deaths = int(record.payload)


def read_contents(path: Path, wanted: Container[Kind] = tuple(Kind)) -> Contents:
    """Reads the records of the wanted kinds, and passes over the others. Raises OSError."""
    contents = Contents()
    with path.open("rb") as file:
        for record in _sound_records(file, wanted):
            if record:
                contents.take(record)
            contents.num_bytes = file.tell()
    return contents


def read_session(path: Path) -> LogHeader | None:
    """Reads only as far as the session's header, which comes before the text. Raises OSError."""
    with path.open("rb") as file:
        record = next(filter(None, _sound_records(file, {Kind.SESSION})), None)
    return _header_in(record) if record else None


def _header_in(record: Record) -> LogHeader | None:
    """Returns None for a header that this release cannot read. The answer is then made anew."""
    try:
        return codec.decode(record.payload, LogHeader)
    except Problem:
        return None


def _sound_records(file: BinaryIO, wanted: Container[Kind]) -> Iterator[Record | None]:
    """Yields each record, or None in place of one that is not wanted."""
    size = os.fstat(file.fileno()).st_size
    kinds = {kind.value: kind for kind in Kind}
    while len(frame := file.read(_FRAME.size)) == _FRAME.size:
        letter, length, checksum = _FRAME.unpack(frame)
        if letter not in kinds or file.tell() + length > size:
            return
        if kinds[letter] not in wanted:
            file.seek(length, os.SEEK_CUR)
            yield None
        elif _checksum(letter, payload := file.read(length)) == checksum:
            yield Record(kinds[letter], payload)
        else:
            return


def _checksum(letter: bytes, payload: bytes) -> int:
    return zlib.crc32(payload, zlib.crc32(letter))
