"""Serves the page at `/`. Its files hold nothing private, so they need no key."""

import re
from pathlib import Path

from aiohttp import web

FOLDER = Path(__file__).with_name("page")
# A browser refuses a module of another type, and the system's own table may be wrong about these.
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
}
# The page shows text that a model wrote. Should any get past the sanitiser, it still cannot run,
# restyle the page or reach another host.
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "Cache-Control": "no-cache",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}
# Some of Ollama's clients take a server for one only if `/` gives exactly this text.
GREETING = "Ollama is running"
# In an `Accept` header, this declines the type that it follows.
_ZERO_WEIGHT = re.compile(r"q=0(\.0*)?")

_FILES = {
    "/" + file.relative_to(FOLDER).as_posix().removesuffix("index.html"): file
    for file in sorted(FOLDER.rglob("*"))
    if file.suffix in MEDIA_TYPES
}
PAGE_PATHS = frozenset(_FILES)


def page_routes() -> list[web.RouteDef]:
    return [web.get(path, _send_root if path == "/" else _send_file) for path in _FILES]


async def _send_root(request: web.Request) -> web.StreamResponse:
    """Sends the page to a browser, which asks for HTML by name, and the greeting to a program."""
    is_browser = any(map(_names_html, request.headers.get("Accept", "").split(",")))
    response = await _send_file(request) if is_browser else web.Response(text=GREETING)
    response.headers["Vary"] = "Accept"
    return response


def _names_html(media_range: str) -> bool:
    media_type, *parameters = (part.strip().lower() for part in media_range.split(";"))
    return media_type == "text/html" and not any(map(_ZERO_WEIGHT.fullmatch, parameters))


async def _send_file(request: web.Request) -> web.FileResponse:
    file = _FILES[request.path]
    content_type = f"{MEDIA_TYPES[file.suffix]}; charset=utf-8"
    return web.FileResponse(file, headers=HEADERS | {"Content-Type": content_type})
