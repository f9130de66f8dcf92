"""Ollama's `keep_alive`: how long a model stays loaded after a request."""

import math
import re

from sdcpd.api_errors import ApiError

# The units of Go's durations, in seconds. "ms" comes before "m" so that it is matched whole.
_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[-+]?(?:0|(?:{_AMOUNT.pattern})+)")
# A model that is to be kept for longer is kept for ever.
LONGEST_KEEP_S = 1e9


def seconds_to_keep(given: float | str | None) -> float | None:
    """Returns `keep_alive` in seconds, which are infinite if it is negative or huge."""
    if isinstance(given, str):
        if not _DURATION.fullmatch(given):
            message = '`keep_alive` must be seconds, or a duration such as "5m" or "1h30m".'
            raise ApiError(message, "keep_alive")
        sign = -1 if given.startswith("-") else 1
        given = sign * sum(float(n) * _UNITS[unit] for n, unit in _AMOUNT.findall(given))
    return given if given is None or 0 <= given <= LONGEST_KEEP_S else math.inf
