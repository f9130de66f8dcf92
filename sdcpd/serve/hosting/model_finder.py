"""Finds the model, and the very weights, that a request's name stands for at this moment."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from sdcpd.api_errors import ApiError
from sdcpd.config.catalogue import Catalogue
from sdcpd.config.listed import Listed
from sdcpd.config.model_names import is_hosted, is_local
from sdcpd.config.settings import Config, ModelSettings
from sdcpd.errors import TransientError, UserError
from sdcpd.models.held_file import is_unchanged
from sdcpd.models.identity import ModelFile, ModelKind
from sdcpd.models.modelfile import Modelfile
from sdcpd.models.pairing import Pairing, is_automatic, pair
from sdcpd.models.projector import ProjectorFile
from sdcpd.models.repairs import why_refused
from sdcpd.models.store import ModelStore
from sdcpd.serve.hosting.pulling import identify_or_pull

# Each unknown name is logged once, and no more than this many of them.
MAX_WARNINGS = 100
MAX_QUOTED_LENGTH = 200
# A file's first reading takes a core for seconds, and must leave threads for finding names.
MAX_READINGS = 2
# The daemon's own settings that go into the plan of every model.
WORKER_SETTINGS = (
    *("sessions", "threads", "fixed_threads", "rule", "own_drafters", "trusted_drafters"),
    *("overcommit", "require_gpu", "gpu_memory"),
)
_KINDS = {"chat": "a chat model", "embedding": "an embedding model", "reranker": "a reranker"}
_SUGGESTED = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2:F16",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2:F16",
}

T = TypeVar("T")
# A model's path, and its settings `lora` and `lora_scale`.
_Weights = tuple[Path, str, float]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelVersion:
    """Settings with particular weights. A file with other bytes makes another version."""

    entry: ModelSettings
    digest: bytes
    file: ModelFile = field(compare=False)
    # Nothing reads it. It makes another projector another version, as `digest` does for `file`.
    projector_digest: bytes | None = None
    projector: ProjectorFile | None = field(default=None, compare=False)
    # Why it has no projector, although some lie beside it.
    why_blind: str | None = field(default=None, compare=False)
    modelfile: Modelfile = field(default_factory=Modelfile, hash=False)
    # What else a reload may change: the WORKER_SETTINGS, and when its template was last written.
    surroundings: Hashable = None


class ModelFinder:
    """Asks the catalogue off the event loop, and knows each file's digest while it is unchanged.

    A name that comes over HTTP is only ever compared with listed names, and never taken for a path.
    """

    def __init__(
        self, config: Config, catalogue: Catalogue, announce: Callable[[str], None]
    ) -> None:
        self._models_path = config.models_path
        self._store = ModelStore(config.models_path)
        self._catalogue = catalogue
        self._announce = announce
        self._files: dict[_Weights, ModelFile] = {}
        # By their model's path, and its setting.
        self._projectors: dict[tuple[Path, str], ProjectorFile] = {}
        self._readings = asyncio.Semaphore(MAX_READINGS)
        self._shared: dict[Hashable, asyncio.Task[Any]] = {}
        self._unknown_names: set[str] = set()
        self._note_settings(config)

    def reconfigure(self, config: Config) -> None:
        """Takes new settings, as does its catalogue. Call it off the loop."""
        self._catalogue.reconfigure(config)
        self._note_settings(config)

    def _note_settings(self, config: Config) -> None:
        self._worker_settings = tuple(getattr(config, key) for key in WORKER_SETTINGS)
        templates = {entry.chat_template for entry in (config, *config.models)}
        self._template_times = {path: _time_of_change(path) for path in templates}

    def _surroundings(self, model: Listed) -> Hashable:
        return self._worker_settings, self._template_times.get(model.entry.chat_template)

    def loading_of(self, model: Listed) -> Hashable:
        """Returns all in the settings on which the model's loading depends."""
        return model.loaded_as, self._surroundings(model)

    async def close(self) -> None:
        """Ends the pulls that requests have caused."""
        tasks = list(self._shared.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def listed(self, afresh: bool = False) -> list[Listed]:
        models = await asyncio.to_thread(self._catalogue.listed, afresh)
        paths = {model.path for model in models}
        self._files = {key: file for key, file in self._files.items() if key[0] in paths}
        self._projectors = {key: file for key, file in self._projectors.items() if key[0] in paths}
        return models

    async def find(self, name: str, is_exact: bool = True) -> Listed:
        """Finds a model of any kind, or raises a 404. With `is_exact`, only `local` falls back."""
        return await asyncio.to_thread(self._choose, name, None, is_exact)

    async def choose(self, name: str, kind: ModelKind | None) -> tuple[Listed, ModelVersion | None]:
        """Finds the model that is to answer, and its version if that is known. Raises ApiError."""

        def look() -> tuple[Listed, ModelVersion | None]:
            model = self._choose(name, kind, is_exact=False)
            self._catalogue.say_what_is_unused(model)
            return model, None if _why_refused(model) else self._known_version(model)

        return await asyncio.to_thread(look)

    def _choose(self, name: str, kind: ModelKind | None, is_exact: bool) -> Listed:
        catalogue = self._catalogue
        model = catalogue.find(name)
        if model is None and not is_exact and self._may_be_new(name):
            catalogue.listed(afresh=True)
            model = catalogue.find(name)
        if model is None and not is_exact and catalogue.may_answer_for(name, self._default(kind)):
            model = self._default(kind) or self._refuse_without_default(kind)
            self._warn_of_unknown(name, model.name)
        elif model is None and is_local(name):
            model = catalogue.default
        elif model is None or (model.path and not os.path.exists(model.path)):
            # The store may have been changed by hand.
            catalogue.listed(afresh=True)
            model = catalogue.find(name)
        if model is None:
            raise not_found(name, catalogue.nearest(name), catalogue.why_missing(name))
        if kind and (actual := model.kind) and actual != kind:
            raise wrong_kind(model.name, actual, kind)
        return model

    def _may_be_new(self, name: str) -> bool:
        """Says whether to look in other programs' folders before the default model answers."""
        is_placeholder = not name or is_local(name) or is_hosted(name)
        return not is_placeholder and name not in self._unknown_names

    def _default(self, kind: ModelKind | None) -> Listed | None:
        models = self._catalogue.listed()
        if kind in (None, "chat") or models[0].kind == kind:
            return models[0]
        # Vectors of two models cannot be compared, so a pull must never change which one answers.
        # Nor may another program's download, so a found model answers only to its own names.
        fitting = [model for model in models if model.is_chosen and model.kind == kind]
        repositories = {model.whole_name.partition(":")[0] for model in fitting}
        return min(fitting, key=lambda model: model.arrival) if len(repositories) == 1 else None

    def _refuse_without_default(self, kind: ModelKind | None) -> Listed:
        wanted = kind or "chat"
        if names := [model.name for model in self._catalogue.listed() if model.kind == wanted]:
            advice = f"Choose from {', '.join(names)}."
        else:
            advice = f"Run `sdcpd pull {_SUGGESTED[wanted]}` to get one."
        message = f"`model` must name {_KINDS[wanted]}. {advice}"
        raise ApiError(message, "model", code="unsupported_parameter")

    def _warn_of_unknown(self, name: str, instead: str) -> None:
        name = name[:MAX_QUOTED_LENGTH]
        is_new = name not in self._unknown_names and len(self._unknown_names) < MAX_WARNINGS
        if name and is_new and not is_local(name):
            self._unknown_names.add(name)
            log.warning("No model is named %a, so %s answers to that name.", name, instead)

    def _known_version(self, model: Listed) -> ModelVersion | None:
        """Returns the version if no file of it needs to be hashed."""
        path = model.path
        file = self._files.get(_weights(path, model.entry)) if path else None
        if not (path and file and is_unchanged(file)):
            return None
        with contextlib.suppress(UserError):  # Whoever asks for the version next is told.
            pairing = _pairing(model.entry, file)
            if pairing.path is None:
                return self._version(model, file, None, pairing.why_none)
            known = self._projectors.get((path, model.entry.projector))
            if known and known.path == str(pairing.path) and is_unchanged(known):
                return self._version(model, file, known)
        return None

    async def version_of(self, model: Listed, path: Path) -> ModelVersion:
        """Identifies a model's files, which takes seconds for a new one. Raises UserError."""
        if known := await asyncio.to_thread(self._known_version, model):
            return known
        key = _weights(path, model.entry)
        file = self._files.get(key)
        if file is None or not await asyncio.to_thread(is_unchanged, file):
            base = await self._read(path, lambda: self._store.identify_file(path, model.own_name))
            file = await self._read(key, lambda: self._store.with_adapter(base, *key[1:]))
            self._files[key] = file
        pairing = await asyncio.to_thread(_pairing, model.entry, file)
        if (found := pairing.path) is None:
            return self._version(model, file, None, pairing.why_none)
        try:
            projector = await self._read(
                (ProjectorFile, found), lambda: self._store.identify_projector(found)
            )
        except UserError as error:
            if not is_automatic(model.entry.projector):
                raise
            return self._version(model, file, None, str(error))
        self._projectors[path, model.entry.projector] = projector
        return self._version(model, file, projector)

    def _version(
        self,
        model: Listed,
        file: ModelFile,
        projector: ProjectorFile | None,
        why_blind: str | None = None,
    ) -> ModelVersion:
        return ModelVersion(
            model.loaded_as,
            file.digest,
            file,
            projector.digest if projector else None,
            projector,
            why_blind,
            model.modelfile.for_loading,
            self._surroundings(model),
        )

    async def loadable_version_of(self, model: Listed) -> ModelVersion:
        """Identifies a model that is to be loaded. Raises UserError."""
        if model.path is None:
            raise TransientError("It was deleted as soon as it had been pulled.")
        if refusal := await asyncio.to_thread(_why_refused, model):
            raise UserError(refusal)
        return await self.version_of(model, model.path)

    async def pull(self, model: Listed) -> None:
        """Fetches a configured model that is not here yet. Raises UserError."""
        await self.obtain(model.entry.model, with_drafter=model.entry.drafts == "auto")
        await self.listed(afresh=True)

    async def _read(self, key: Hashable, identify: Callable[[], T]) -> T:
        async def read() -> T:
            async with self._readings:
                return await asyncio.to_thread(identify)

        return await self._once(key, read)

    async def obtain(self, spec: str, with_drafter: bool = False) -> ModelFile:
        """Identifies a model that the settings name, pulling it if need be. Raises UserError."""

        async def obtain() -> ModelFile:
            meant = await asyncio.to_thread(self._catalogue.spec_of, spec)
            return await identify_or_pull(meant, self._models_path, self._announce, with_drafter)

        return await self._once(spec, obtain)

    async def _once(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Does slow work once for all who wait for it, and finishes it even if they leave."""
        if key not in self._shared:
            task = self._shared[key] = asyncio.create_task(work())
            task.add_done_callback(lambda _: self._shared.pop(key))
            # If everyone has left, a failure is nobody's to read.
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        result: T = await asyncio.shield(self._shared[key])
        return result


def _why_refused(model: Listed) -> str | None:
    name = model.entry.model if model.is_configured else model.name
    return why_refused(model.path, name) if model.path else None


def _weights(path: Path, entry: ModelSettings) -> _Weights:
    return path, entry.lora, entry.lora_scale


def _pairing(entry: ModelSettings, file: ModelFile) -> Pairing:
    return pair(Path(file.path), entry.projector) if file.kind == "chat" else Pairing()


def _time_of_change(path: str) -> float | None:
    with contextlib.suppress(OSError, ValueError):  # Loading the model will say what is wrong.
        return os.path.getmtime(os.path.expanduser(path))
    return None


def not_found(name: str, nearest: list[str], why: str = "") -> ApiError:
    # Ollama's clients look for the words "not found".
    verdict = f"model {name[:MAX_QUOTED_LENGTH]!r} not found. {why}".rstrip()
    message = f"{verdict} Nearest here: {', '.join(nearest)}"
    return ApiError(message, "model", status=404, code="model_not_found")


def wrong_kind(name: str, actual: ModelKind, wanted: ModelKind) -> ApiError:
    message = f"{name} is {_KINDS[actual]}, and this route needs {_KINDS[wanted]}."
    return ApiError(message, "model", code="unsupported_parameter")
