"""Applies the configuration's file again while the daemon runs."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Iterable

from msgspec.structs import replace

from sdcpd.api_errors import ApiError, status_of
from sdcpd.config.catalogue import Catalogue
from sdcpd.config.listed import Listed
from sdcpd.config.reading import ConfigSource, Reading
from sdcpd.config.settings import NOT_INHERITED, Config
from sdcpd.errors import ConfigurationError, UserError
from sdcpd.prompting.request import Chat, ChatMessage, GenerationRequest, Json
from sdcpd.serve.backend import DaemonBackend, Lifecycle
from sdcpd.serve.hosting.deployer import Deployer
from sdcpd.serve.hosting.model_finder import ModelFinder
from sdcpd.serve.hosting.model_loader import ModelLoader
from sdcpd.serve.listening import ClientPort, check_exposure, tls_context
from sdcpd.serve.resources import DaemonResources
from sdcpd.serve.service_folders import say_what_is_unseen
from sdcpd.tasks import uninterrupted

# These went into sockets, folders, the store or the choice of kernels, which outlive every model.
NEED_RESTART = (
    *("host", "port", "sdcp_host", "sdcp_port", "state_dir", "models_dir"),
    *("cache_memory", "cache_disk", "cache_hours", "flush_each_round", "kernels", "tuning"),
)
# A certificate can be renewed, but a port cannot begin or cease to speak TLS.
TLS_FILES = ("tls_certificate", "tls_key")
# Any chat template must be able to render this.
GREETING = GenerationRequest(Chat((ChatMessage("user", "Hello"),)))

log = logging.getLogger(__name__)


class Reloader:
    """Tries new settings on parts that serve nobody, and only then gives them to those that do.

    It stops no answer. A loaded model that the new settings have changed is an outdated version,
    which is unloaded once its answers have ended. Only loading a model proves that it loads, so if
    a changed default model does not, the old settings are put back.
    """

    def __init__(
        self,
        source: ConfigSource,
        with_default_model: Callable[[Reading], Config],
        backend: DaemonBackend,
        resources: DaemonResources,
        port: ClientPort,
        finder: ModelFinder,
        loader: ModelLoader,
        new_deployer: Callable[[DaemonResources, Catalogue, ModelFinder], Deployer],
        announce: Callable[[str], None],
    ) -> None:
        self._source = source
        self._with_default_model = with_default_model
        self._backend = backend
        self._resources = resources
        self._port = port
        self._finder = finder
        self._loader = loader
        self._new_deployer = new_deployer
        self._announce = announce
        self._is_reloading = False

    async def reload(self) -> Json:
        """Returns which settings changed, and what became of each. Raises ApiError."""
        if self._backend.phase != Lifecycle.SERVING:
            raise ApiError(
                f"Nothing was changed: the daemon is {self._backend.health()}.", status=503
            )
        if self._is_reloading:
            raise ApiError("Another reload is under way.", status=409)
        self._is_reloading = True
        try:
            return await self._reload()
        except (UserError, ApiError) as error:
            log.warning("The configuration was not reloaded: %s", error)
            message = f"Nothing was changed. {error}"
            status = error.status if isinstance(error, ApiError) else status_of(error)
            raise ApiError(message, status=status, code="invalid_configuration") from None
        finally:
            self._is_reloading = False

    async def _reload(self) -> Json:
        reading = await asyncio.to_thread(self._source.read)
        written, at_start = reading.config, self._source.at_start.config
        # The file must be one with which the daemon would also start.
        check_exposure(written)
        switches_tls = written.has_tls != at_start.has_tls
        fixed = (*NEED_RESTART, *TLS_FILES) if switches_tls else NEED_RESTART
        running = self._resources.config
        # Some of what is fixed, such as the tuning, was settled at the start.
        config = await asyncio.to_thread(
            self._with_default_model,
            dataclasses.replace(
                reading, config=replace(written, **{key: getattr(running, key) for key in fixed})
            ),
        )
        check_exposure(config)
        tls = await asyncio.to_thread(tls_context, written)
        catalogue = await asyncio.to_thread(Catalogue, config)
        has_new_default = await self._try_models(catalogue)
        try:
            await uninterrupted(self._apply_to_models(config))
            if has_new_default:
                await self._backend.load("", None)
        except BaseException:
            await uninterrupted(self._apply_to_models(running))
            raise
        logging.getLogger("sdcpd").setLevel(config.log_level.upper())
        self._port.reconfigure(config)
        self._port.use_tls(tls)
        applied = _differing(running, config, Config.__struct_fields__)
        outcome = {
            "file": str(reading.file) if reading.file else None,
            "applied": applied,
            "needs_restart": _differing(at_start, written, fixed),
            "overridden": _overridden(self._source.at_start, reading),
        }
        log.info("Reloaded. Changed: %s", ", ".join(applied or ["no setting"]))
        if "model_folders" in applied:
            say_what_is_unseen(config, catalogue.findings.problems)
        if waiting := outcome["needs_restart"]:
            log.warning("These take effect only at the next start: %s", ", ".join(waiting))
        return outcome

    async def _try_models(self, catalogue: Catalogue) -> bool:
        """Plans each configured model that would be loaded differently. Raises UserError.

        Returns whether the default model is among them.
        """
        config = catalogue.config
        finder = await asyncio.to_thread(ModelFinder, config, catalogue, self._announce)
        deployer = self._new_deployer(self._resources.configured_as(config), catalogue, finder)
        before = [self._finder.loading_of(model) for model in await self._finder.listed()]
        try:
            # As at a start, only the default model is pulled before anyone asks for it.
            if (default := catalogue.default).path is None:
                await _naming(default, finder.pull(default))
            default, *others = await finder.listed(afresh=True)
            # A start proves only the default, so a table that takes its place counts as new.
            if has_new_default := finder.loading_of(default) != before[0]:
                await _naming(default, self._try_model(default, finder, deployer))
            for model in others:
                if model.is_configured and model.path and finder.loading_of(model) not in before:
                    await _naming(model, self._try_model(model, finder, deployer))
            return has_new_default
        finally:
            await finder.close()

    async def _try_model(self, model: Listed, finder: ModelFinder, deployer: Deployer) -> None:
        version = await finder.loadable_version_of(model)
        await self._loader.plan_with(deployer, version)
        if version.file.kind == "chat":
            # This also shows whether llama.cpp knows its architecture and its vocabulary.
            async with deployer.open_preparer(version) as preparer:
                try:
                    if model.entry.chat_template:
                        await preparer.apply_template(GREETING)
                except ApiError as error:
                    raise ConfigurationError(str(error)) from None

    async def _apply_to_models(self, config: Config) -> None:
        # This comes first, so that no new version is planned under the old settings.
        self._resources.config = config
        self._loader.set_limits(config.max_loaded_models, config.idle_s)
        await asyncio.to_thread(self._finder.reconfigure, config)


async def _naming(model: Listed, work: Awaitable[None]) -> None:
    try:
        await work
    except UserError as error:
        raise type(error)(f"{model.name} could not be loaded: {error}") from None


def _differing(old: Config, new: Config, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if getattr(old, key) != getattr(new, key)]


def _overridden(at_start: Reading, now: Reading) -> list[str]:
    """Lists the settings that were edited in the file, and that a flag or a variable outranks."""
    file = now.from_file
    hidden = set(now.outranking)
    if "model" in hidden:  # What the file says of its own model does not hold for another.
        hidden |= {k for k in NOT_INHERITED if k in file and file[k] != getattr(now.config, k)}
    return sorted(key for key in hidden if file.get(key) != at_start.from_file.get(key))
