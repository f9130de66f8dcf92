"""Who may use the front end, and whose cached prompts they share."""

import fnmatch
import glob
import hmac
import ipaddress
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from sdcpd.api_errors import ApiError

# Desktop apps made with Electron, Tauri or VS Code send these. No web page can.
APP_ORIGINS = ("app://*", "file://*", "tauri://*", "vscode-file://*", "vscode-webview://*")
# The public DNS has no such names, so a web page cannot point one of them at this machine.
PRIVATE_NAMES = ("*.local", "*.internal", "*.home.arpa")
_ADDRESS_RANGE = re.compile(r"(^|//)\d+\.[\d.*:]*$")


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


def _matches(text: str, host: str, patterns: Sequence[str]) -> bool:
    """Compares without regard to case. A `*` stands for anything, and nothing else is special.

    But a range of addresses fits only an address, as anyone can have the name 192.168.1.example.
    """
    return any(
        fnmatch.fnmatchcase(text.lower(), "*".join(map(glob.escape, each.split("*"))))
        for each in (pattern.rstrip("/").lower() for pattern in patterns)
        if _is_address(host) or not _ADDRESS_RANGE.search(each)
    )


@dataclass
class Access:
    """The front end's rules for keys, hosts and origins, which a reload may change."""

    api_keys: Sequence[str]
    # Known only to those who can read the state folder.
    administrator_key: str
    allowed_hosts: Sequence[str]
    cors_origins: Sequence[str]
    # From an API key, or a name that `user_of` gave, to its cache scope.
    scope_for: Callable[[str], bytes]
    # From the same to the owner of its stored responses. Clearing the cache changes every scope,
    # but no owner, so that a background response stays within its client's reach.
    owner_for: Callable[[str], bytes]
    # Names the user of the machine who sent a request.
    user_of: Callable[[web.Request], str] = lambda _: ""

    def check_sender(self, request: web.Request) -> None:
        """Keeps out web pages, which can post to this machine or point a name of theirs at it."""
        if self.api_keys:
            return  # a page does not know the key
        host = _host_of("//" + request.headers.get("Host", "localhost"))
        if not self._allows_host(host):
            raise ApiError(
                f"The Host {host[:100]!r} is not allowed. Add it to `allowed_hosts`.", status=403
            )
        origin = request.headers.get("Origin")
        is_own_page = origin == f"{request.scheme}://{request.host}"
        if origin and not (is_own_page or self._allows(origin)):
            raise ApiError(
                f"The Origin {origin[:100]!r} is not allowed. Add it to `cors_origins`.", status=403
            )

    def _allows_host(self, host: str) -> bool:
        # A name of one word, such as a container's, is not in the public DNS either.
        is_private = is_loopback(host) or _is_address(host) or (host and "." not in host)
        own = socket.gethostname()
        return bool(is_private) or _matches(host, host, (*PRIVATE_NAMES, own, *self.allowed_hosts))

    def _allows(self, origin: str) -> bool:
        host = _host_of(origin)
        is_local = is_loopback(host) or host == "0.0.0.0"
        return is_local or _matches(origin, host, (*APP_ORIGINS, *self.cors_origins))

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin")
        if origin and self._allows(origin):
            wanted = request.headers.get("Access-Control-Request-Headers", "")
            response.headers.update(
                {
                    "Access-Control-Allow-Origin": origin,
                    "Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE",
                    "Access-Control-Allow-Headers": wanted,
                    "Access-Control-Expose-Headers": "Retry-After",
                    "Access-Control-Max-Age": "600",
                }
            )
            response.headers.add("Vary", "Origin")

    def scope_of(self, request: web.Request) -> bytes:
        """Returns the request's cache scope. Raises ApiError if it needs a key and lacks one."""
        return self.scope_for(self._client_of(request))

    def owner_of(self, request: web.Request) -> str:
        return self.owner_for(self._client_of(request)).hex()

    def _client_of(self, request: web.Request) -> str:
        """Returns the request's API key, or else its user's name. Raises ApiError likewise."""
        matches = [key for key in self.api_keys if _has_key(request, key)]
        if self.api_keys and not matches and not _has_key(request, self.administrator_key):
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return matches[0] if matches else self.user_of(request)

    def check_administrator(self, request: web.Request) -> None:
        if not _has_key(request, self.administrator_key):
            raise ApiError("Only the daemon's own user, or root, may do this.", status=403)


def _has_key(request: web.Request, key: str) -> bool:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
    return any(
        hmac.compare_digest(key.encode(), each.strip().encode(errors="replace")) for each in given
    )
