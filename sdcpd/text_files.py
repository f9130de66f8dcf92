"""Turns the bytes of a user's file into text."""

import io
from pathlib import Path

import webencodings


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decodes UTF-8, or what a byte-order mark declares, and makes every line ending `\\n`.

    Encodings are never guessed, since a wrong guess would silently change a key, a path or a
    prompt. `errors` is as for `bytes.decode`; when it is strict, ValueError names the bad line.
    """
    try:
        text, _ = webencodings.decode(data, webencodings.UTF8, errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return io.StringIO(text, newline=None).read()


def read_text_file(path: str | Path, max_bytes: int) -> str:
    """Reads and decodes a file unless it is too large. Raises OSError or ValueError."""
    with open(path, "rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes >> 20} MiB")
    return decode_text(data)
