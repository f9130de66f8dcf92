"""Reads Ollama's store.

`manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, each of which is a file
`blobs/sha256-HEX`. Ollama writes the manifest last, so a download that is under way has none.
"""

import contextlib
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from sdcpd.models.found.found_model import FoundModel, Unusable
from sdcpd.models.found.reader import FolderReader
from sdcpd.models.modelfile import ExampleMessage, Modelfile, Parameter

DEFAULT_HOST, DEFAULT_NAMESPACE = "registry.ollama.ai", "library"
# Of models that were each created from the one before.
MAX_ANCESTORS = 8
_LAYER_PREFIX = "application/vnd.ollama.image."
_PART_OF_NAME = re.compile(r"\w[\w.:-]*", re.ASCII)
_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_ROLES = ("system", "user", "assistant")

T = TypeVar("T")


class _Layer(Struct, rename="camel"):
    # It becomes a file's name, so nothing else may pass.
    digest: Annotated[str, Meta(pattern=r"^(sha256[:-][0-9a-fA-F]{64})?\Z")] = ""
    media_type: str = ""
    size: int = 0
    # What `create` took it from: a file's path, or the name of a model.
    origin: str = field(default="", name="from")


class _Manifest(Struct):
    config: _Layer | None = None
    layers: list[_Layer] | None = None

    def by_kind(self) -> dict[str, list[_Layer]]:
        layers: dict[str, list[_Layer]] = defaultdict(list)
        for layer in self.layers or ():
            layers[layer.media_type.removeprefix(_LAYER_PREFIX)].append(layer)
        return layers


class _Config(Struct):
    renderer: str = ""
    remote_host: str = ""


class _Message(Struct):
    role: str = ""
    content: str = ""


class _NoWeights(Exception):
    """Its text completes a sentence that begins with the model's name."""


def is_store(folders: list[str]) -> bool:
    return {"manifests", "blobs"} <= set(folders)


def models_in(store: Path, reader: FolderReader) -> Iterator[FoundModel | Unusable]:
    for manifest in _manifests(store / "manifests", 3, reader):
        host, namespace, model, tag = manifest.parts[-4:]
        whole = f"{namespace}/{model}:{tag}"
        if host.lower() != DEFAULT_HOST:
            name = f"{host}/{whole}"
        else:
            name = f"{model}:{tag}" if namespace.lower() == DEFAULT_NAMESPACE else whole
        try:
            yield _model(name, manifest, store / "blobs", reader)
        except _NoWeights as reason:
            yield Unusable(name, f"Ollama's {name} {reason}.")
        except FileNotFoundError as error:
            lack = f"lacks its file {error.filename}. `ollama pull {name}` fetches that again"
            yield Unusable(name, f"Ollama's {name} {lack}.")
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}"
            yield Unusable(name, f"Ollama's {name} cannot be read: {cause}.")
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            yield Unusable(name, f"Ollama's {name} is damaged: {error}.")


def _manifests(folder: Path, depth: int, reader: FolderReader) -> Iterator[Path]:
    folders, files = reader.entries(folder)
    for name in filter(_PART_OF_NAME.fullmatch, folders if depth else files):
        yield from _manifests(folder / name, depth - 1, reader) if depth else [folder / name]


def _model(name: str, path: Path, blobs: Path, reader: FolderReader) -> FoundModel:
    """Reads one manifest. Raises _NoWeights, or the error of a file that is missing or damaged."""

    def blob(layer: _Layer) -> Path:
        return blobs / layer.digest.replace(":", "-")

    def decoded(layer: _Layer, kind: type[T]) -> T:
        return msgspec.json.decode(reader.read(blob(layer)), type=kind)

    def texts(*kinds: str) -> list[str]:
        wanted = (layer for kind in kinds for layer in layers[kind])
        return [reader.read(blob(layer)).decode(errors="replace") for layer in wanted]

    def weights(kind: str) -> Path | None:
        return (
            _whole(blob(layers[kind][-1]), layers[kind][-1].size, reader) if layers[kind] else None
        )

    content = reader.read(path)
    manifest = msgspec.json.decode(content, type=_Manifest)
    layers = manifest.by_kind()
    has_config = manifest.config and manifest.config.digest
    config = decoded(manifest.config, _Config) if manifest.config and has_config else _Config()
    if config.remote_host:
        raise _NoWeights("runs in the cloud, and has no weights on this machine")
    if (model := weights("model")) is None:
        raise _NoWeights(
            "is in the format of its MLX engine, which llama.cpp does not read. `sdcpd pull` "
            "fetches a GGUF file from Hugging Face"
            if layers["tensor"]
            else "has no weights"
        )
    if len(layers["adapter"]) > 1:
        raise _NoWeights("has several adapters, and sdcpd applies only one to a model")

    parameters: dict[str, Parameter] = {}
    messages: list[_Message] = []
    for layer in layers["params"]:
        parameters |= _parameters(decoded(layer, dict[str, Any]))
    for layer in layers["messages"]:
        messages = decoded(layer, list[_Message])
    stamp = reader.watch(path)
    return FoundModel(
        name=name,
        keeper="ollama",
        path=model,
        longer_name="" if "/" in name else f"{DEFAULT_NAMESPACE}/{name}",
        projector=weights("projector"),
        adapter=weights("adapter"),
        modelfile=Modelfile(
            system=["", *texts("system")][-1],
            parameters=parameters,
            messages=_examples(messages),
            template=["", *texts("prompt", "template")][-1],
            overrides_template=_has_own_template(layers, path.parents[3], reader),
            renderer=config.renderer,
            license="\n".join(texts("license")),
        ),
        digest=hashlib.sha256(content).hexdigest(),
        modified_ns=stamp.modified_ns if stamp else 0,
        added_ns=stamp.changed_ns if stamp else 0,
    )


def _has_own_template(
    layers: dict[str, list[_Layer]], manifests: Path, reader: FolderReader
) -> bool:
    """Says whether a user gave this model, or one that it comes from, a template for its parent's.

    One that was created from a file has a template only because Ollama needs one.
    """
    with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.DecodeError):
        for _ in range(MAX_ANCESTORS):
            if not (layers["template"] and layers["model"]):
                break
            if not (parent := _NAME.fullmatch(layers["template"][-1].origin)):
                return bool(_NAME.fullmatch(layers["model"][-1].origin))
            host, namespace, model, tag = parent.groups()
            parts = host or DEFAULT_HOST, namespace or DEFAULT_NAMESPACE, model, tag or "latest"
            content = reader.read(manifests.joinpath(*parts))
            layers = msgspec.json.decode(content, type=_Manifest).by_kind()
    return False


def _whole(blob: Path, size: int, reader: FolderReader) -> Path:
    """Checks that a large layer is there and can be read, without reading it."""
    reader.watch(blob)
    if (actual := blob.stat().st_size) != size or not blob.is_file():
        raise ValueError(f"{blob} has {actual:,} bytes instead of {size:,}")
    os.close(os.open(blob, os.O_RDONLY))
    return blob


def _parameters(values: dict[str, Any]) -> dict[str, Parameter]:
    """Keeps a value of a kind that no parameter has as its JSON, so that the log can name it."""
    parameters: dict[str, Parameter] = {}
    for name, value in values.items():
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            parameters[name] = tuple(value)
        elif isinstance(value, bool | int | float | str):
            parameters[name] = value
        elif value is not None:
            parameters[name] = msgspec.json.encode(value).decode()
    return parameters


def _examples(messages: list[_Message]) -> tuple[ExampleMessage, ...]:
    """Leaves out the results of tools, which a chat that was saved as a model may have."""
    kept = [{"role": each.role.lower(), "content": each.content} for each in messages]
    return msgspec.convert([m for m in kept if m["role"] in _ROLES], tuple[ExampleMessage, ...])
