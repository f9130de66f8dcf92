"""Lists, describes, pulls and deletes models for the front end."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from sdcpd.api.backend import ModelCard, ModelListing, RunningModel
from sdcpd.api_errors import ApiError
from sdcpd.config.catalogue import Catalogue, Listed
from sdcpd.config.settings import Config, ModelSettings
from sdcpd.errors import UserError
from sdcpd.models.details import read_details
from sdcpd.models.gguf_header import read_trained_context
from sdcpd.models.identity import ModelFile
from sdcpd.models.spec import Repository, parse_hub_spec
from sdcpd.models.stamps import FileStamp, stamps_of
from sdcpd.models.store import ModelStore
from sdcpd.planning.layout import wanted_context
from sdcpd.prompting.request import Json
from sdcpd.serve.hosting.model_loader import ModelLoader
from sdcpd.serve.hosting.pulling import pull_in_child

MAX_PULLS = 4

log = logging.getLogger(__name__)


class ModelLibrary:
    """Lists, describes, pulls and deletes models, as the front end's Library.

    A name that comes over HTTP is only ever compared with listed names, or read as a repository on
    the hub. It is never taken for a path.
    """

    def __init__(self, config: Config, catalogue: Catalogue, loader: ModelLoader) -> None:
        self._config = config
        self._catalogue = catalogue
        self._loader = loader
        self._store = ModelStore(config.models_path)
        self._files: dict[Path, tuple[tuple[FileStamp, ...], ModelFile]] = {}
        # A file's first reading takes a core for seconds, and one at a time is enough.
        self._reading = asyncio.Lock()
        self._num_pulls = 0

    async def listings(self) -> list[ModelListing]:
        def describe(model: Listed) -> ModelListing:
            trained = read_trained_context(model.path) if model.path else None
            return ModelListing(model.name, model.kind, self._context_of(model.entry, trained))

        return await asyncio.to_thread(lambda: list(map(describe, self._catalogue.listed())))

    def _context_of(self, entry: ModelSettings, trained: int | None) -> int | None:
        if resident := self._loader.residents.get(entry):
            return resident.deployment.plan.context
        return wanted_context(entry, trained) if trained else entry.context or None

    def resolve(self, name: str) -> str:
        return self._find(name).name

    def _find(self, name: str) -> Listed:
        if model := self._catalogue.find(name):
            return model
        raise _not_found(name)

    async def card(self, name: str | None) -> ModelCard:
        model = self._find(self._catalogue.default.name if name is None else name)
        if model.path is None:
            raise _not_found(model.name)
        try:
            return await self._card(model.entry, model.path)
        except UserError as error:
            raise ApiError(f"{model.name} cannot be read: {error}", status=422) from None

    async def cards(self) -> list[ModelCard]:
        cards = []
        for model in self._catalogue.listed():
            if model.path:
                with contextlib.suppress(UserError):  # one damaged file must not hide the others
                    cards.append(await self._card(model.entry, model.path))
        return cards

    async def _card(self, entry: ModelSettings, path: Path) -> ModelCard:
        async with self._reading:
            file = await asyncio.to_thread(self._identify, path)
            details = await asyncio.to_thread(read_details, path)
        context = self._context_of(entry, file.trained_context) or 0
        return ModelCard(entry.name, file, details, context, entry.system)

    def _identify(self, path: Path) -> ModelFile:
        try:
            stamps = stamps_of([path])
        except OSError as error:
            raise UserError(f"{error.strerror}.") from None
        if path not in self._files or self._files[path][0] != stamps:
            self._files[path] = stamps, self._store.identify_file(path, path.name)
        return self._files[path][1]

    async def loaded(self) -> list[RunningModel]:
        models = []
        for resident in list(self._loader.residents.values()):
            plan = resident.deployment.plan
            with contextlib.suppress(UserError):
                card = await self._card(plan.entry, Path(plan.file.path))
                models.append(
                    RunningModel(card, plan.total_bytes, plan.gpu_bytes, resident.seconds_left)
                )
        return models

    async def unload(self, name: str) -> None:
        # A model may still be loaded after its file has left the store.
        loaded = [entry for entry in self._loader.residents if entry.name == name]
        await self._loader.unload(loaded[0] if loaded else self._find(name).entry)

    async def pull(self, name: str, report: Callable[[Json], None]) -> None:
        spec = _on_the_hub(name)
        if spec is None:
            if (model := self._catalogue.find(name)) and model.path:
                return
            raise ApiError(
                f"{name[:200]!r} is not a model on Hugging Face. Give owner/repo[:QUANT]; Ollama's "
                "own library cannot be pulled from.",
                "model",
            )
        if self._store.find(spec):
            return
        if self._num_pulls >= MAX_PULLS:
            raise ApiError(f"{MAX_PULLS} pulls are already running.", status=429)
        self._num_pulls += 1
        try:
            log.info("Pulling %s", spec.name)
            await pull_in_child(spec, self._config.models_path, self._config.drafts != (), report)
        except UserError as error:
            raise ApiError(str(error), "model", status=422, code="model_not_pulled") from None
        finally:
            self._num_pulls -= 1

    async def delete(self, name: str) -> None:
        """Removes and unloads a model by its full name, as a short one might mean another."""
        spec = _on_the_hub(name)
        spellings = {name.removesuffix(":latest").lower(), spec.name.lower() if spec else None}
        stored = [model for model in self._store.stored() if model.name.lower() in spellings]
        if not stored:
            raise _not_found(name)
        users = [model for model in self._catalogue.listed() if model.path in stored[0].parts]
        try:
            await asyncio.to_thread(self._store.remove, stored[0].name)
        except UserError as error:
            raise ApiError(str(error), status=422) from None
        log.info("Deleted %s", stored[0].name)
        for model in users:
            await self._loader.unload(model.entry)


def _on_the_hub(name: str) -> Repository | None:
    try:
        return parse_hub_spec(name.removesuffix(":latest"))
    except UserError as error:
        raise ApiError(str(error), "model") from None


def _not_found(name: str) -> ApiError:
    # Ollama's clients look for the words "not found".
    return ApiError(f"model {name[:200]!r} not found", "model", status=404)
