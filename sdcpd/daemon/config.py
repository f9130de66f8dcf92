"""Settings. Flags override SDCPD_* variables, which override the file."""

import difflib
import os
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import platformdirs
from msgspec import Meta, Struct

from sdcpd.errors import ConfigurationError
from sdcpd.text_files import decode_text
from sdcpd.transport.identity import BaseUri

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0"
DEFAULT_DRAFTS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0",
    "HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0",
)
MAX_FILE_BYTES = 1 << 20

Text = Annotated[str, Meta(min_length=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]


class Config(Struct, frozen=True, kw_only=True):
    """config/sdcpd.toml says what each setting means."""

    model: Text = DEFAULT_MODEL
    drafts: Annotated[tuple[Text, ...], Meta(max_length=16)] = DEFAULT_DRAFTS
    context: Annotated[int, Meta(ge=0, le=1 << 20)] = 0
    sessions: Annotated[int, Meta(ge=1, le=64)] = 8
    threads: Annotated[int, Meta(ge=0, le=1024)] = 0
    kernels: Literal["auto", "avx512", "avx2", "off"] = "auto"
    rule: Literal["auto", "2", "192"] = "auto"
    host: Text = "127.0.0.1"
    port: Port = 8642
    api_keys: tuple[Text, ...] = ()
    allow_unauthenticated: bool = False
    allowed_hosts: tuple[Text, ...] = ()
    sdcp_host: Text = "127.0.0.1"
    sdcp_port: Port = 0
    trusted_drafters: tuple[Text, ...] = ()
    state_dir: str = ""
    models_dir: str = ""
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def state_path(self) -> Path:
        return (
            Path(self.state_dir or platformdirs.user_state_path("sdcpd") / "state")
            .expanduser()
            .absolute()
        )

    @property
    def models_path(self) -> Path:
        return (
            Path(self.models_dir or platformdirs.user_data_path("sdcpd") / "models")
            .expanduser()
            .absolute()
        )


_TYPES = typing.get_type_hints(Config, include_extras=True)


def load_config(
    file: Path | None, flags: Mapping[str, object], environment: Mapping[str, str] = os.environ
) -> Config:
    """A flag that was not given is None or an empty tuple."""
    settings: dict[str, Any] = {}
    for layer in (
        _read_file(file) if file else {},
        _read_environment(environment),
        {k: _checked(k, v, "the command line") for k, v in flags.items() if v not in (None, ())},
    ):
        if "model" in layer:
            settings["drafts"] = ()  # drafters that were chosen for another model may not fit
        settings |= layer
    return Config(**settings)


def _checked(key: str, value: object, source: str) -> object:
    if key not in _TYPES:
        (nearest,) = difflib.get_close_matches(key, _TYPES, n=1, cutoff=0)
        raise ConfigurationError(f"{key!r} in {source} is not a setting. Did you mean {nearest!r}?")
    try:
        checked = msgspec.convert(str(value) if key == "rule" else value, _TYPES[key], strict=False)
        if key == "trusted_drafters":
            return tuple(str(BaseUri.parse(uri)) for uri in checked)
    except ValueError as error:
        is_choice = typing.get_origin(_TYPES[key]) is Literal
        hint = f" Choose from {', '.join(typing.get_args(_TYPES[key]))}." if is_choice else ""
        raise ConfigurationError(f"{key!r} in {source} is not valid: {error}.{hint}") from None
    return checked


def _read_file(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        table = tomllib.loads(decode_text(data))
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"{path} cannot be read as TOML: {error}") from None
    return {key: _checked(key, value, str(path)) for key, value in table.items()}


def _read_environment(environment: Mapping[str, str]) -> dict[str, object]:
    settings = {}
    for key in _TYPES:
        if (text := environment.get(name := f"SDCPD_{key.upper()}")) is not None:
            is_list = isinstance(getattr(Config(), key), tuple)
            value = [item.strip() for item in text.split(",") if item.strip()] if is_list else text
            if text or is_list:
                settings[key] = _checked(key, value, name)
    return settings
