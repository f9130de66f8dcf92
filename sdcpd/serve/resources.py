"""What `serve` holds whichever models are loaded: state, cache and the router's port."""

import asyncio
import contextlib
import copy
import itertools
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Self

from sdcpd.api_errors import ApiError
from sdcpd.commit_log.server.lmdb_logs import LmdbLogs
from sdcpd.config.settings import Config
from sdcpd.errors import UserError
from sdcpd.planning.cache_budgets import open_prefix_index
from sdcpd.planning.layout import unfilled_cache_bytes
from sdcpd.prefix_cache.server.routes import PrefixCacheServer
from sdcpd.processes.core_share import CoreShare
from sdcpd.protocol.problems import Problem
from sdcpd.response_store.folder import ResponseFolder
from sdcpd.response_store.store import ResponseStore
from sdcpd.router.generation import log_of
from sdcpd.serve.dispatcher import Dispatcher
from sdcpd.serve.service_folders import check_folders
from sdcpd.serve.startup import listen_or_explain
from sdcpd.serve.state import Scopes, claimed
from sdcpd.tasks import first_of, uninterrupted
from sdcpd.transport.certificates import Authority, Credentials
from sdcpd.transport.identity import BaseUri, Identity, Role
from sdcpd.transport.server import serving

CERTIFICATE_CHECK_S = 2

# Returns the keys of the logs whose sessions are running.
LiveLogs = Callable[[], set[str]]

log = logging.getLogger(__name__)


class DaemonResources:
    """Owns the state folder and all that is opened from it, for as long as `exit_stack` lasts.

    These outlive a change of model, so the router keeps its address and saved KV stays usable.
    """

    def __init__(self, config: Config, exit_stack: contextlib.AsyncExitStack) -> None:
        self.config = config
        self.dispatcher = Dispatcher()
        self.core_share = CoreShare()
        exit_stack.callback(os.close, self.core_share.descriptor)
        self._certificates: dict[Path, Identity] = {}
        # Those of the responses that an earlier daemon left unfinished.
        self._inherited_logs: set[str] = set()
        check_folders(config)
        state = config.state_path
        try:
            exit_stack.enter_context(claimed(state))
            self._authority = Authority(state / "authority")
            self.scopes = Scopes(state / "scope-secret.v1", "the cache starts empty")
            self.owners = Scopes(state / "owner-secret.v1", "no stored response is found")
            self.responses = ResponseStore(lambda: self.config)
            exit_stack.callback(self.responses.close)
            self.logs = LmdbLogs(state / "commit-logs", flushes_each_commit=config.flush_each_round)
            exit_stack.callback(self.logs.close)
            exit_stack.push_async_callback(self._forget_finished_logs)
            self.prefix_cache = exit_stack.enter_context(
                contextlib.closing(PrefixCacheServer(open_prefix_index(config)))
            )
            exit_stack.push_async_callback(self.prefix_cache.catch_up)
            self._listener, self.router_uri, folder = self.new_instance(
                Role.ROUTER, "router", exit_stack, config.sdcp_port
            )
        except OSError as error:
            raise UserError(
                f"The state folder cannot be used: {error}. Choose another --state-dir."
            ) from None
        self.credentials = Credentials(folder)

    def configured_as(self, config: Config) -> Self:
        """Returns the same resources under other settings, on which those can be tried."""
        trial = copy.copy(self)
        trial.config = config
        return trial

    def new_instance(
        self, role: Role, name: str, exit_stack: contextlib.AsyncExitStack, port: int = 0
    ) -> tuple[socket.socket, str, Path]:
        """Returns a listening socket, its base URI, and a folder with a certificate for that URI.

        The socket stays open here, so a worker keeps its URI and certificate over a restart.
        """
        host = self.config.sdcp_host.lower()
        listener = exit_stack.enter_context(listen_or_explain(host, port, "sdcp_host or sdcp_port"))
        identity = Identity(role, str(BaseUri(host, listener.getsockname()[1])))
        folder = self._free_folder(name.replace(" ", "-"))
        (folder / "key.pem").unlink(missing_ok=True)
        self._authority.issue(identity, folder, is_lasting=False)
        self._certificates[folder] = identity
        exit_stack.callback(self._certificates.pop, folder)
        return listener, identity.uri, folder

    def _free_folder(self, name: str) -> Path:
        """Names an unused folder for a certificate. A second model's verifier gets a number."""
        names = (f"{name}.{number}" if number > 1 else name for number in itertools.count(1))
        folders = (self.config.state_path / "instances" / each for each in names)
        return next(folder for folder in folders if folder not in self._certificates)

    def reserved_cache_bytes(self) -> int:
        return unfilled_cache_bytes(self.config, self.prefix_cache.index.memory.used_bytes)

    async def _resumable_logs(self) -> set[str]:
        """Returns the keys of the logs of unfinished background responses, running or not."""
        sessions = await self.responses.call(ResponseFolder.unfinished_sessions)
        return {log_of(session).key for session in sessions}

    async def _forget_finished_logs(self) -> None:
        kept = await self._resumable_logs()
        if self._inherited_logs - kept:
            # A response that ended before its session was resumed has left its log open.
            with contextlib.suppress(Problem):
                await self.logs.close_abandoned(kept)
        await self.logs.forget_finished(kept)

    async def close_abandoned_logs(self) -> None:
        """Closes the logs that an earlier daemon left open for good, and deletes the expired ones.

        They are deleted now because loading a model may take long, or fail.
        """
        kept = self._inherited_logs = await self._resumable_logs()
        try:
            await self.logs.collect(kept)
            await self.logs.close_abandoned(kept)
        except Problem as problem:
            raise UserError(
                f"Cannot start: {problem}. Check the disk of {self.config.state_path}."
            ) from None

    async def clear_cache(self, live_logs: LiveLogs) -> None:
        """Forgets every prompt and answer, but for those of the sessions that are running."""
        try:
            await uninterrupted(self._clear(live_logs))
        except (OSError, Problem) as error:
            raise ApiError(f"The cache was not wholly cleared: {error}.", status=503) from None

    async def _clear(self, live_logs: LiveLogs) -> None:
        # Saved KV goes first, which on a full disk makes room for the two new files.
        try:
            await self.prefix_cache.clear(self.scopes.renew())
        finally:
            await self.responses.call(ResponseFolder.clear)
            kept = await self._resumable_logs()
            await self.logs.clear(lambda: live_logs() | kept)
            await asyncio.to_thread(self.scopes.save)

    async def collect_logs(self, live_logs: LiveLogs) -> None:
        """Deletes the commit logs whose retention has ended."""
        kept = await self._resumable_logs()
        try:
            await self.logs.collect(live_logs() | kept)
        except Problem as problem:
            log.warning("Old commit logs were not removed: %s", problem)

    async def run(self) -> None:
        async with serving(self._listener, self.credentials, self.dispatcher):
            await first_of(self._renew_certificates(), self.logs.run(), self.responses.run())

    async def _renew_certificates(self) -> None:
        """Checks often, because a machine may wake, or have its clock set, outside their dates."""
        has_warned = False
        while True:
            await asyncio.sleep(CERTIFICATE_CHECK_S)
            try:
                for folder, identity in self._certificates.items():
                    self._authority.renew_if_due(identity, folder)
                self.credentials.refresh()
            except (OSError, UserError) as error:
                if not has_warned:
                    log.warning("Certificates could not be renewed: %s", error)
                has_warned = True
