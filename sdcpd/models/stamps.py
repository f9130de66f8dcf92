"""Tells in microseconds whether a model's files can have changed since their digest was taken."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from sdcpd.errors import UserError

MAX_REMEMBERED_FILES = 1024

Facts = TypeVar("Facts")


class FileStamp(Struct, frozen=True):
    """What the file system says about one file. While it stays the same, so does the content.

    A program can set `modified_ns` back, as `cp -p` does, but not `changed_ns`. The latter also
    moves on a rename or a chmod, so another stamp does not prove that the content is different.
    """

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamps_of(paths: Iterable[Path | str]) -> tuple[FileStamp, ...]:
    """Returns the files' stamps, following symbolic links. Raises OSError if one is missing."""
    return tuple(
        FileStamp(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for stat in map(os.stat, paths)
    )


def remembered_until_changed(read: Callable[[Path], Facts]) -> Callable[[Path], Facts]:
    """Keeps what `read` returns for a file while its stamp holds. OSError becomes UserError."""

    @functools.lru_cache(MAX_REMEMBERED_FILES)
    def read_stamped(path: Path, stamps: tuple[FileStamp, ...]) -> Facts:
        return read(path)

    @functools.wraps(read)
    def remembering(path: Path) -> Facts:
        try:
            return read_stamped(path, stamps_of([path]))
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None

    return remembering
