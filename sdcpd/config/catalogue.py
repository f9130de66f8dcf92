"""The models that a request may name: those configured, and all that are in the store."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict, replace

from sdcpd.config.settings import ANY_STORED_MODEL, DEFAULT_DRAFTS, Config, ModelSettings, merged
from sdcpd.errors import ConfigurationError, UserError
from sdcpd.models.identity import ModelKind, read_kind
from sdcpd.models.spec import DEFAULT_QUANTISATION, Spec, parse_spec
from sdcpd.models.store import ModelStore

MAX_NAME_LENGTH = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listed:
    """A model that requests may name. Its `entry` holds its settings, and always has a name."""

    entry: ModelSettings
    # The model's own name, from its SPEC or the store, whatever the configuration calls it.
    own_name: str
    # None for a configured model that has not been pulled yet.
    path: Path | None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def kind(self) -> ModelKind | None:
        return read_kind(self.path) if self.path else None

    def short_names(self) -> set[str]:
        """Returns its names in lower case: with or without owner and quantisation, or a file's."""
        name = self.own_name.lower()
        names = {name, name.partition(":")[0]}
        names |= {each.rpartition("/")[2] for each in names}
        if self.path:
            names |= {self.path.name.lower(), self.path.stem.lower()}
        return names


class Catalogue:
    """Maps the names in requests to models' settings. It neither pulls nor loads anything.

    The store is read each time, so that a model can be asked for as soon as it has been pulled.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._store = ModelStore(config.models_path)
        self._configured: dict[str, tuple[ModelSettings, Spec]] = {}
        self._for_stored = merged(asdict(config), {"model": ANY_STORED_MODEL})
        for entry in (config.default_model, *config.models):
            if entry.model == ANY_STORED_MODEL and self._configured:
                self._for_stored = entry
            else:
                self._add(entry)
        self.default, _ = next(iter(self._configured.values()))

    def _add(self, entry: ModelSettings) -> None:
        try:
            spec, *_ = [parse_spec(text) for text in (entry.model, *entry.named_drafts)]
        except UserError as error:
            raise ConfigurationError(str(error)) from None
        name = entry.name or spec.name
        if name in self._configured and entry.name:
            raise ConfigurationError(f"Two models have the name {name!r}; change one.")
        self._configured.setdefault(name, (self._complete(entry, name), spec))

    def _complete(self, entry: ModelSettings, name: str) -> ModelSettings:
        return replace(entry, name=name, drafts=entry.drafts if self._config.own_drafters else ())

    def say_what_is_not_inherited(self) -> None:
        """Logs the settings at the top of the file that stored models do not get."""
        config = self._config
        is_set = {
            "context": config.context not in (0, self._for_stored.context),
            "chat_template": bool(config.chat_template),
            "drafts": config.drafts not in ("auto", DEFAULT_DRAFTS, self._for_stored.drafts),
        }
        if keys := [key for key in is_set if is_set[key]]:
            log.info(
                "Only %s gets the setting of %s. Another model takes it from its [[models]] "
                'table, or from one with model = "*" if it has none.',
                self.default.name,
                " and ".join(keys),
            )

    def listed(self) -> list[Listed]:
        """Lists the default model, the others that are configured, and the rest of the store."""
        models = {
            name: Listed(entry, spec.name, self._path_of(spec))
            for name, (entry, spec) in self._configured.items()
        }
        configured = {model.path for model in models.values()}
        for stored in self._store.stored():
            path = stored.parts[0]
            # An imported file answers to its own name even if a table gives it another.
            if stored.is_imported or path not in configured:
                entry = self._complete(replace(self._for_stored, model=str(path)), stored.name)
                models.setdefault(stored.name, Listed(entry, stored.name, path))
        return list(models.values())

    def _path_of(self, spec: Spec) -> Path | None:
        with contextlib.suppress(OSError):  # a folder that has gone; loading it will say so
            return self._store.find(spec)
        return None

    def find(self, name: str | None) -> Listed | None:
        """Finds a model by any of several spellings, since people and proxies change names."""
        models = self.listed()
        if exact := [model for model in models if model.name == name]:
            return exact[0]
        for spelling in _spellings(name or ""):
            for wanted in (spelling, f"{spelling}:{DEFAULT_QUANTISATION.lower()}"):
                if alike := [model for model in models if model.name.lower() == wanted]:
                    return alike[0]
            if alike := [model for model in models if spelling in model.short_names()]:
                return alike[0]
        return None


def _spellings(name: str) -> Iterator[str]:
    """Yields the name, and then what is left without each prefix such as `openai/` or `hf.co/`."""
    rest = name[:MAX_NAME_LENGTH].strip().lower().removesuffix(":latest")
    while rest:
        yield rest
        rest = rest.partition("/")[2]
