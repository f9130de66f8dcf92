"""The port on which the front end listens for clients."""

import contextlib
import secrets
import ssl
from typing import cast

from aiohttp import web

from sdcpd.api.access import Access
from sdcpd.api.app import FrontEnd
from sdcpd.api.backend import Backend, Library
from sdcpd.config.settings import Config
from sdcpd.errors import ConfigurationError
from sdcpd.serve.client_connections import ClientConnections
from sdcpd.serve.resources import DaemonResources
from sdcpd.serve.socket_owners import SocketOwners
from sdcpd.serve.startup import listen_or_explain
from sdcpd.serve.state import DaemonAddress
from sdcpd.transport.accepting import Acceptor, share_of_descriptors
from sdcpd.transport.identity import BaseUri

# How long streams get to receive their closing error.
SHUTDOWN_S = 1.0
# The SDCP port takes an eighth, and the rest is kept for files and for starting workers.
DESCRIPTOR_SHARE = 1 / 4


async def open_front_end(
    backend: Backend,
    library: Library,
    resources: DaemonResources,
    tls: ssl.SSLContext | None,
    exit_stack: contextlib.AsyncExitStack,
) -> str:
    """Starts listening for clients, and returns the URL at which this machine reaches it."""
    config = resources.config
    listener = exit_stack.enter_context(listen_or_explain(config.host, config.port, "--port"))
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    authority = BaseUri(host, listener.getsockname()[1]).authority
    scheme = "https" if tls else "http"
    address = DaemonAddress(f"{scheme}://{authority}", secrets.token_hex(32))
    hosts = (*config.allowed_hosts, config.host)
    owners = None if config.api_keys else SocketOwners.open(listener)
    if owners:
        exit_stack.callback(owners.close)
    clients = ClientConnections(owners)
    access = Access(
        config.api_keys,
        address.key,
        hosts,
        config.cors_origins,
        resources.scopes.of,
        clients.user_of,
    )
    application = FrontEnd(backend, library, access).application()
    application.middlewares.insert(0, clients.note_use)
    # Cancelling the handler of a client that has gone is what frees its session.
    runner = web.AppRunner(
        application, handler_cancellation=True, access_log=None, shutdown_timeout=SHUTDOWN_S
    )
    await runner.setup()
    exit_stack.push_async_callback(runner.cleanup)
    limit = share_of_descriptors(DESCRIPTOR_SHARE)
    acceptor = Acceptor(listener, cast(web.Server, runner.server), tls, limit, clients.idle_from)
    await exit_stack.enter_async_context(acceptor.running())
    exit_stack.enter_context(address.published(config.state_path))
    return address.url


def tls_context(config: Config) -> ssl.SSLContext | None:
    if not (config.tls_certificate or config.tls_key):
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
