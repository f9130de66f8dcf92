"""Takes an image's file out of the text that a client has sent for it. Nothing is ever fetched."""

import binascii
import contextlib
import hashlib
import re

from sdcpd.prompting.request import Image

MAX_FILE_BYTES = 96 << 20

_SEND_BYTES = "Nothing is ever fetched, so send the file's own bytes, in base64."
_DATA_URL = re.compile(r"\s*data:([^,]{0,200}),", re.IGNORECASE)
# A path is told by a character that base64 lacks, since every JPEG in base64 begins with a slash.
_ADDRESS = re.compile(r"\s*+(?:[a-zA-Z][\w+.-]{0,30}:|[^\n]{0,4096}\.\w{3,4}\s*\Z)")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_IGNORED = b" \t\r\n="


def image_from(text: str | None, kind: str, param: str) -> Image:
    """Reads a data URL or bare base64. What is wrong with it goes in the image's `fault`.

    Any media type is ignored, since clients often give a wrong one.
    """
    try:
        data, fault = _file_in(text), ""
    except ValueError as error:
        data, fault = b"", str(error)
    return Image(0, data, hashlib.sha256(data).digest(), fault=fault, kind=kind, param=param)


def _file_in(text: str | None) -> bytes:
    if text is None:
        raise ValueError(f"It has no data, or only a file's id. {_SEND_BYTES}")
    if len(text) * 3 // 4 > MAX_FILE_BYTES:
        raise ValueError(f"Its file is larger than {MAX_FILE_BYTES >> 20} MiB.")
    if url := _DATA_URL.match(text):
        if "base64" not in url[1].lower():
            raise ValueError("Its data URL is not in base64.")
        text = text[url.end() :]
    elif _ADDRESS.match(text):
        raise ValueError(f"It is given as a URL or a path. {_SEND_BYTES}")
    try:
        data = _from_base64(text)
    except ValueError:
        raise ValueError("It is not valid base64.") from None
    if not data:
        raise ValueError("It is empty.")
    return data


def _from_base64(text: str) -> bytes:
    """Also takes the alphabet for URLs, white space and any padding, at twice the cost."""
    with contextlib.suppress(binascii.Error):
        return binascii.a2b_base64(text, strict_mode=True)
    digits = text.encode().translate(_FROM_URL_SAFE, _IGNORED)
    return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
