"""Hashes the files of a model, a projector or an adapter, and remembers the result on disk."""

import contextlib
import hashlib
import os
from pathlib import Path

from msgspec.structs import astuple

from sdcpd.models.stamps import FileStamp
from sdcpd.protocol.codec import encode


def file_digest(parts: tuple[Path, ...], stamps: tuple[FileStamp, ...], cache: Path) -> bytes:
    """Returns the parts' SHA-256. That takes seconds, so it is kept by their paths and stamps."""
    facts = [
        (os.fsencode(part.resolve()), *astuple(stamp))
        for part, stamp in zip(parts, stamps, strict=True)
    ]
    entry = cache / hashlib.sha256(encode(facts)).hexdigest()
    with contextlib.suppress(OSError):
        if len(digest := entry.read_bytes()) == 32:
            return digest
    hasher = hashlib.sha256()
    for part in parts:
        with part.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    with contextlib.suppress(OSError):  # a read-only store only costs time
        cache.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(hasher.digest())
    return hasher.digest()
