"""Finds the running daemon and talks to it. Commands import this late, as httpx2 loads slowly."""

import asyncio
import contextlib
import copy
import subprocess
from collections.abc import Callable, Coroutine, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from sdcpd.api_client import SILENCE_LIMIT_S, ApiClient, Json, NotUnderstood, Refused, Unreachable
from sdcpd.cli.system_service import RUNTIME, settings
from sdcpd.config.settings import Config
from sdcpd.errors import UserError
from sdcpd.serve.state import DaemonAddress
from sdcpd.transport.identity import BaseUri

_KEY_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

T = TypeVar("T")


class NotRunning(UserError):
    """Raised if no daemon is found. Some commands then work on the state folder themselves."""


class DaemonClient:
    """Calls this user's daemon, or else the system service, or else whatever is at the set port.

    If the settings name a state folder, only the daemon of that folder will do, and the
    constructor raises NotRunning when there is none. Calls follow a daemon that starts again from
    the same folder, with whatever port and key it has then.
    """

    def __init__(self, config: Config, own_process: subprocess.Popen[bytes] | None = None) -> None:
        # The daemon's process, if this command has started it and will end it.
        self.own_process = own_process
        self._api_key = next(iter(config.api_keys), "")
        self._silence_limit_s: float | None = SILENCE_LIMIT_S
        self._folder, address = _find_daemon(config)
        self._turn_to(address)

    def _turn_to(self, address: DaemonAddress) -> None:
        self._address = address
        # An https URL comes only from the daemon's own files, and names this machine by an
        # address that its certificate, made for other hosts, need not list.
        self.api = ApiClient(
            address.url,
            address.key or self._api_key,
            checks_certificate=False,
            silence_limit_s=self._silence_limit_s,
        )

    def another(self, silence_limit_s: float | None = SILENCE_LIMIT_S) -> "DaemonClient":
        """Returns a client of the same daemon, which another thread may use."""
        other = copy.copy(self)
        other._silence_limit_s = silence_limit_s
        other._turn_to(self._address)
        return other

    def ask(self, method: str, path: str, body: Json | None = None) -> Any:
        return self._call(lambda: self.api.ask(method, path, body))

    def sees(self, model: str) -> bool:
        listing = self.ask("GET", f"/v1/models/{quote(model, safe='')}")
        return "vision" in listing.get("capabilities", ())

    def listing_of(self, name: str) -> Json:
        """Describes the model that a name stands for. Raises UserError if there is none."""
        # Unless asked to be exact, the API lets the default model answer to some unknown names.
        return dict(self.ask("GET", f"/v1/models/{quote(name, safe='')}?exact=true"))

    def chat_model_named(self, name: str) -> str:
        """Returns the listed name of the chat model that a name stands for. Raises UserError."""
        listing = self.listing_of(name)
        if listing["kind"] != "chat":
            raise UserError(f"{listing['id']} cannot chat: its kind is {listing['kind']}.")
        return str(listing["id"])

    def follow(self, path: str, body: Json, on_line: Callable[[Json], None]) -> None:
        self._call(lambda: self.api.follow(path, body, on_line))

    def follow_events(self, path: str, on_event: Callable[[Json], None]) -> None:
        self._call(lambda: self.api.follow_events("GET", path, None, on_event))

    def _call(self, request: Callable[[], Coroutine[None, None, T]]) -> T:
        self._find_again()
        with self._explaining():
            try:
                return asyncio.run(request())
            except Refused as refusal:
                # A request that waited in a held socket reaches the next daemon with the old key.
                if refusal.status not in _KEY_REFUSALS or not self._find_again():
                    raise
            return asyncio.run(request())

    def _find_again(self) -> bool:
        """Points `api` at where the daemon is now, and says whether its address or key is new."""
        address = self._folder and DaemonAddress.read(self._folder)
        if not address or address == self._address:
            return False
        self._turn_to(address)
        return True

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        url = self.api.url
        try:
            yield
        except Unreachable:
            raise NotRunning(f"No sdcpd answers at {url}. Start one with `sdcpd serve`.") from None
        except NotUnderstood as error:
            raise UserError(f"What answers at {url} is not sdcpd ({error}).") from None
        except Refused as refusal:
            if refusal.status == HTTPStatus.UNAUTHORIZED:
                advice = "Put one in SDCPD_API_KEYS, or use sudo."
                raise Refused(f"{refusal} {advice}", refusal.status) from None
            raise


def daemon_named_by(file: Path | None, state_dir: str | None) -> DaemonClient:
    """Returns a client of the daemon that --config and --state-dir lead to."""
    with settings(file, {"state_dir": state_dir}) as config:
        return DaemonClient(config)


def _find_daemon(config: Config) -> tuple[Path | None, DaemonAddress]:
    """Returns the daemon's address, after the folder in which it is published, if it is."""
    if address := DaemonAddress.read(config.state_path):
        return config.state_path, address
    if config.state_dir:
        raise NotRunning(f"No sdcpd is running with the state folder {config.state_path}.")
    if address := DaemonAddress.read(RUNTIME):
        return RUNTIME, address
    return None, DaemonAddress(f"http://{BaseUri(config.host, config.port).authority}", "")
