"""Who may use the front end, and whose cached prompts they share."""

import hmac
import ipaddress
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from aiohttp import web

from sdcpd.api.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


class Access:
    def __init__(self, api_keys: Sequence[str], allowed_hosts: Sequence[str]) -> None:
        self._scopes = {key.encode(): secrets.token_bytes(16) for key in api_keys}
        self._open_scope = secrets.token_bytes(16)
        self._allowed_hosts = {host.lower() for host in allowed_hosts}

    def check_sender(self, request: web.Request) -> None:
        """Keeps out web pages, which can post to this machine or point a name of theirs at it."""
        if self._scopes or "*" in self._allowed_hosts:
            return  # a page does not know the key
        host = _host_of("//" + request.headers.get("Host", "localhost"))
        origin = _host_of(request.headers.get("Origin", "//localhost"))
        for header, name, is_safe in (
            ("Host", host, is_loopback(host) or _is_address(host)),
            ("Origin", origin, is_loopback(origin)),
        ):
            if not is_safe and name not in self._allowed_hosts:
                raise ApiError(
                    f"The {header} {name[:100]!r} is not allowed. Add it to `allowed_hosts`.",
                    status=403,
                )

    def scope_of(self, request: web.Request) -> bytes:
        """Raises ApiError unless the request has a configured key, or none is configured."""
        if not self._scopes:
            return self._open_scope
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        candidate = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        matches = [
            scope for key, scope in self._scopes.items() if hmac.compare_digest(key, candidate)
        ]
        if not matches:
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return matches[0]
