"""The port on which the front end listens for clients."""

import contextlib
import logging
import secrets
import ssl
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web

from sdcpd.api.access import Access, is_loopback
from sdcpd.api.app import FrontEnd
from sdcpd.api.backend import Backend, Library
from sdcpd.config.settings import Config
from sdcpd.errors import ConfigurationError
from sdcpd.prompting.request import Json
from sdcpd.serve.client_connections import ClientConnections
from sdcpd.serve.held_sockets import HeldSockets
from sdcpd.serve.notify import Notifier
from sdcpd.serve.resources import DaemonResources
from sdcpd.serve.socket_owners import SocketOwners
from sdcpd.serve.state import DaemonAddress
from sdcpd.transport.accepting import Acceptor, share_of_descriptors
from sdcpd.transport.identity import BaseUri

# How long streams get to receive their closing error.
SHUTDOWN_S = 1.0
# The SDCP port takes an eighth, and the rest is kept for files and for starting workers.
DESCRIPTOR_SHARE = 1 / 4

log = logging.getLogger(__name__)


def check_exposure(config: Config) -> None:
    """Refuses settings that would open the daemon, or its router, to more than was meant."""
    if not (is_loopback(config.host) or config.api_keys or config.allow_unauthenticated):
        raise ConfigurationError(
            f"On {config.host}, anyone who can reach this machine could use the model. Set "
            "SDCPD_API_KEYS, or SDCPD_ALLOW_UNAUTHENTICATED=true if that is what you want."
        )
    if config.sdcp_host in ("0.0.0.0", "::"):
        raise ConfigurationError(
            "sdcp_host must be the address or name that other hosts use for this one."
        )


class ClientPort:
    """The front end's socket, and who may use it. Constructing it only checks the settings."""

    def __init__(self, config: Config, held: HeldSockets, notifier: Notifier) -> None:
        check_exposure(config)
        self._held = held
        self._notifier = notifier
        self._tls = tls_context(config)
        self._clients = ClientConnections()

    async def open(
        self,
        backend: Backend,
        library: Library,
        reload: Callable[[], Awaitable[Json]],
        resources: DaemonResources,
        exit_stack: contextlib.AsyncExitStack,
    ) -> str:
        """Starts listening for clients, and returns the URL at which this machine reaches it."""
        config, clients = resources.config, self._clients
        listener = exit_stack.enter_context(self._held.listener(config, self._notifier))
        self._listener = listener
        exit_stack.callback(clients.close)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
        authority = BaseUri(host, listener.getsockname()[1]).authority
        scheme = "https" if self._tls else "http"
        address = DaemonAddress(f"{scheme}://{authority}", secrets.token_hex(32))
        scope_for, owner_for = resources.scopes.of, resources.owners.of
        self._access = Access((), address.key, (), (), scope_for, owner_for, clients.user_of)
        self.reconfigure(config)
        front_end = FrontEnd(backend, library, self._access, reload, resources.responses)
        self.responses = front_end.responses
        application = front_end.application()
        application.middlewares.insert(0, clients.note_use)
        application.on_response_prepare.append(clients.announce_closing)
        # Cancelling the handler of a client that has gone is what frees its session.
        runner = web.AppRunner(
            application, handler_cancellation=True, access_log=None, shutdown_timeout=SHUTDOWN_S
        )
        await runner.setup()
        exit_stack.push_async_callback(runner.cleanup)
        # Before the first client, who may ask for a response that the last daemon left.
        await self.responses.load()
        exit_stack.push_async_callback(self.responses.close)
        limit = share_of_descriptors(DESCRIPTOR_SHARE)
        server = cast(web.Server, runner.server)
        self._acceptor = Acceptor(listener, server, self._tls, limit, clients.idle_from)
        await exit_stack.enter_async_context(self._acceptor.running())
        exit_stack.enter_context(address.published(config.state_path))
        return address.url

    def hand_over(self) -> bool:
        """If systemd holds the port, leaves new connections to the next daemon and returns True."""
        if self._held.outlive_daemon:
            self._acceptor.stop_accepting()
            self._clients.keeps_alive = False
        return self._held.outlive_daemon

    async def drain(self) -> None:
        """After `hand_over`, waits until every connection has had its last answer."""
        await self._acceptor.drain()

    def reconfigure(self, config: Config) -> None:
        """Applies the keys, hosts and origins to the requests that are yet to come."""
        if not config.api_keys and self._clients.owners is None:
            self._clients.owners = SocketOwners.open(self._listener)
        self._access.api_keys = config.api_keys
        self._access.allowed_hosts = (*config.allowed_hosts, config.host)
        self._access.cors_origins = config.cors_origins
        for origin in config.cors_origins:
            if "://" not in origin and "*" not in origin and origin != "null":
                log.warning(
                    "No page has the origin %a: it lacks a scheme, such as https://", origin
                )

    def use_tls(self, renewed: ssl.SSLContext | None) -> None:
        """Gives later connections another certificate, if the port speaks TLS at all."""
        if self._tls and renewed:
            self._acceptor.tls = renewed


def tls_context(config: Config) -> ssl.SSLContext | None:
    if not config.has_tls:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # The empty password makes an encrypted key fail, where it would wait at a prompt.
        context.load_cert_chain(config.tls_certificate, config.tls_key or None, password="")
    except OSError as error:
        raise ConfigurationError(
            f"tls_certificate and tls_key must name a PEM certificate and its key: {error}"
        ) from None
    return context
