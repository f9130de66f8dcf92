"""Reads and checks the settings. Flags override SDCPD_* variables, which override the file."""

import contextlib
import difflib
import json
import logging
import os
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import platformdirs
from msgspec.structs import asdict

from sdcpd.config.address import host_and_port
from sdcpd.config.settings import (
    ANY_STORED_MODEL,
    MAX_FILE_BYTES,
    Budget,
    Config,
    Count,
    Drafts,
    Layers,
    ModelSettings,
    Penalty,
    Port,
    RepeatPenalty,
    Seed,
    Share,
    Size,
    Temperature,
    Thinking,
    TuningSetting,
    merged,
)
from sdcpd.errors import ConfigurationError
from sdcpd.sizes import parse_size
from sdcpd.text_files import read_text_file
from sdcpd.transport.identity import BaseUri

# How alike, by difflib's ratio, an unknown key must be to a setting for that to be suggested.
NEAR_SPELLING = 0.7
# For a Service named sdcpd, Kubernetes sets SDCPD_PORT=tcp://10.0.0.1:8642 in every pod beside it.
SERVICE_LINK_SCHEMES = ("tcp://", "udp://", "sctp://")
# Where one of these is set beside a `model`, it goes back to this when another model replaces that.
_PAIRED_WITH_MODEL = {"chat_template": "", "projector": "auto", "lora": "", "lora_scale": 1.0}

log = logging.getLogger(__name__)

_TYPES = typing.get_type_hints(Config, include_extras=True)
_TABLE_TYPES = {key: _TYPES[key] for key in ModelSettings.__struct_fields__}
_HINTS = {
    Budget: ' Give "auto" or a size.',
    Size: ' Give a size, such as "1 GiB".',
    Drafts: ' Give "auto" or a list of models.',
    TuningSetting: ' Give "auto" or a table, as in config/sdcpd.toml.',
    Layers: ' Give "auto", "all" or a number.',
    Thinking: ' Give "auto", true, false, "low", "medium", "high" or a number of tokens.',
}
# These take words as well as numbers, so a number that comes as text has to be read first.
_WORDS_OR_NUMBERS = (Layers, Thinking, Temperature, Count, Seed, Share, RepeatPenalty, Penalty)


@dataclass(frozen=True)
class Reading:
    """The settings as they were written at one moment."""

    config: Config
    file: Path | None
    from_file: Mapping[str, object]
    # The settings that a variable or a flag gives.
    outranking: frozenset[str]

    @property
    def names_model(self) -> bool:
        return "model" in self.from_file or "model" in self.outranking


class ConfigSource:
    """A file, variables and flags, which can be read again. Reading raises ConfigurationError.

    A flag that was not given is None or an empty tuple. The default `file` is the user's own.
    """

    def __init__(
        self,
        file: Path | None,
        flags: Mapping[str, object],
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self._file = file
        self._flags = {key: value for key, value in flags.items() if value not in (None, ())}
        self._environment = environment
        self.at_start = self.read()
        # If the user's own file goes, that is a mistake. The defaults would drop the keys in it.
        self._file = self.at_start.file

    def read(self) -> Reading:
        own_file = platformdirs.user_config_path("sdcpd") / "sdcpd.toml"
        file = self._file or (own_file if os.path.exists(own_file) else None)
        from_file = _with_port_apart(_read_file(file), str(file)) if file else {}
        variables = _with_port_apart(_read_environment(self._environment), "the variables")
        flags = {k: _checked(k, v, "the command line") for k, v in self._flags.items()}
        flags = _with_port_apart(flags, "the command line")
        config = _combined(from_file, variables, flags)
        return Reading(config, file, from_file, frozenset(variables | flags))


def load_config(
    file: Path | None, flags: Mapping[str, object], environment: Mapping[str, str] = os.environ
) -> Config:
    return ConfigSource(file, flags, environment).at_start.config


def _with_port_apart(layer: dict[str, Any], source: str) -> dict[str, Any]:
    """Moves a port that is written in `host` to the setting `port`."""
    if "host" not in layer:
        return layer
    try:
        host, port = host_and_port(layer["host"])
    except ValueError as error:
        raise ConfigurationError(f"'host' in {source} is not valid: {error}.") from None
    if port is not None and layer.get("port", port) != port:
        raise ConfigurationError(f"'host' and 'port' in {source} name different ports.")
    return layer | {"host": host} | ({} if port is None else {"port": port})


def _combined(*layers: Mapping[str, Any]) -> Config:
    """Lets each layer override those before it."""
    settings: dict[str, Any] = {}
    paired: set[str] = set()
    for layer in layers:
        if table := _table_named(layer.get("model"), settings):
            settings, paired = _with_table_as_default(table, settings), set()
            layer = {key: value for key, value in layer.items() if key != "model"}
        if "model" in layer:
            # Another model's name and drafters may not fit, but lookup alone fits any.
            settings |= {"name": "", "drafts": () if settings.get("drafts") == () else "auto"}
            if paired and layer["model"] != settings["model"]:
                settings |= {key: _PAIRED_WITH_MODEL[key] for key in paired}
        given = layer.keys() & _PAIRED_WITH_MODEL.keys()
        paired = paired | given if "model" in layer else paired - given
        settings |= layer
    tables = tuple(merged(settings, table) for table in settings.pop("models", ()))
    return Config(**settings, models=tables)


def _table_named(name: str | None, settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Finds the table that a variable or a flag gives as the model."""
    tables = (each for each in settings.get("models", ()) if each["model"] != ANY_STORED_MODEL)
    return next((each for each in tables if name == (each.get("name") or each["model"])), None)


def _with_table_as_default(table: Mapping[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """Moves a table to the top. The other models still inherit what the top had before."""
    others = [{"model": ANY_STORED_MODEL}, *(each for each in top["models"] if each is not table)]
    complete = [asdict(merged(top, each)) for each in others]
    return top | asdict(merged(top, table)) | {"models": complete}


def _checked(key: str, value: object, source: str, types: Mapping[str, Any] = _TYPES) -> Any:
    """Converts one setting's value to its type, or raises an error that names `source`."""
    if key not in types:
        if key in _TYPES:
            raise ConfigurationError(f"{key!r} in {source} belongs above the first [[models]].")
        near = difflib.get_close_matches(key.lower(), types, n=1, cutoff=NEAR_SPELLING)
        hint = f"Did you mean {near[0]!r}?" if near else "config/sdcpd.toml lists them all."
        raise ConfigurationError(f"{key!r} in {source} is not a setting. {hint}")
    kind = types[key]
    if key == "models" and isinstance(value, list):
        value = [_checked_table(table, f"[[models]] of {source}") for table in value]
    try:
        if kind in (Budget, Size) and isinstance(value, str) and value != "auto":
            value = parse_size(value)
        if kind == Drafts and value in (["auto"], ("auto",)):  # from a variable or a flag
            value = "auto"
        if kind == Drafts and value in (["none"], ("none",)):
            value = ()
        if kind in (*_WORDS_OR_NUMBERS, TuningSetting) and isinstance(value, str):
            with contextlib.suppress(ValueError):
                value = int(value) if value.isdigit() else json.loads(value)
        checked = msgspec.convert(str(value) if key == "rule" else value, kind, strict=False)
        if key == "trusted_drafters":
            return tuple(str(BaseUri.parse(uri)) for uri in checked)
    except ValueError as error:
        is_choice = typing.get_origin(kind) is Literal
        hint = (
            f" Choose from {', '.join(typing.get_args(kind))}."
            if is_choice
            else _HINTS.get(kind, "")
        )
        raise ConfigurationError(f"{key!r} in {source} is not valid: {error}.{hint}") from None
    # Tables stay as they were written until the merge, which must see what each leaves out.
    return value if key == "models" else checked


def _checked_table(table: object, source: str) -> object:
    if not isinstance(table, dict):
        return table
    return {key: _checked(key, value, source, _TABLE_TYPES) for key, value in table.items()}


def _read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text_file(path, MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"{path} cannot be read as TOML: {error}") from None
    settings = {key: _checked(key, value, str(path)) for key, value in table.items()}
    has_tables = any(table["model"] != ANY_STORED_MODEL for table in settings.get("models", ()))
    if has_tables and "model" not in settings:
        return _with_first_table_as_default(settings, path)
    return settings


def _with_first_table_as_default(top: dict[str, Any], path: Path) -> dict[str, Any]:
    """Moves the first table to the top of a file that names no model there.

    What the top says holds for every table, and in such a file so does its `context`.
    """
    for key in ("name", "drafts"):
        if top.get(key) and top[key] != "auto":
            log.warning("%r at the top of %s is not used: set it in a [[models]] table.", key, path)
    tables = list(top["models"])
    if not any(table["model"] == ANY_STORED_MODEL for table in tables):
        tables.append({"model": ANY_STORED_MODEL})
    first, *others = (
        table | {"context": table.get("context") or top.get("context", 0)}
        for table in sorted(tables, key=lambda table: table["model"] == ANY_STORED_MODEL)
    )
    # They are merged now, because the first table's values are about to replace the top's.
    complete = [asdict(merged(top, table)) for table in others]
    return {**top, "name": "", "drafts": "auto", **first, "models": complete}


def _read_environment(environment: Mapping[str, str]) -> dict[str, object]:
    settings = {}
    for key, kind in _TYPES.items():
        name = f"SDCPD_{key.upper()}"
        text = environment.get(name)
        if text is None or (kind == Port and text.startswith(SERVICE_LINK_SCHEMES)):
            continue
        if isinstance(getattr(Config(), key), tuple):
            if key in ("cors_origins", "allowed_hosts"):  # Docker's env files keep their quotes.
                text = text.strip("\"'")
            items = [item.strip() for item in text.split(",") if item.strip()]
            settings[key] = _checked(key, items, name)
        elif text:
            settings[key] = _checked(key, text, name)
    return settings
