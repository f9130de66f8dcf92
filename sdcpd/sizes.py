"""Numbers of bytes, as people write them."""

import re

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?b?)|b)?", re.IGNORECASE)
_PREFIXES = "kmgt"


def parse_size(text: str) -> int:
    """Returns the number of bytes in a size such as "2 GiB", or raises ValueError.

    MB is a million bytes. MiB, and a bare M as systemd reads it, are 2^20.
    """
    match = _SIZE.fullmatch(text.strip())
    if match is None or len(match[1]) > 20:
        raise ValueError(f'{text!r} is not a size such as "2 GiB" or "512MB"')
    power = _PREFIXES.index(match[2].lower()) + 1 if match[2] else 0
    base = 1000 if (match[3] or "").lower() == "b" else 1024
    return round(float(match[1]) * int(base**power))


def show_size(num_bytes: float) -> str:
    if num_bytes >= 1 << 30:
        return f"{num_bytes / (1 << 30):.1f} GiB"
    return f"{num_bytes / (1 << 20):.0f} MiB"
