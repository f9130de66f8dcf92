"""Turns the bytes of a user's file into text."""

import io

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
