"""Chooses a model's files on the hub, and stores them if they are new or have changed."""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from sdcpd.errors import UserError
from sdcpd.models.checkpoint_files import (
    IMAGE_SETTINGS_FILES,
    SETTINGS_FILES,
    is_encoder_checkpoint,
    weight_files,
)
from sdcpd.models.gguf_names import (
    as_stored_projector,
    choose_gguf,
    choose_mtp_head,
    choose_projector,
    default_tag,
    file_tag,
    is_projector,
)
from sdcpd.models.identity import ENCODER_ARCHITECTURES, is_sound
from sdcpd.models.soundness import is_sound_projector
from sdcpd.models.spec import Repository
from sdcpd.models.store import ModelStore, Stored
from sdcpd.models.store.filling import check_space
from sdcpd.puller.conversion.convert import Converter, space_needed
from sdcpd.puller.hub import HubRepository, sha256_of

_ENCODER_TASKS = ("feature-extraction", "sentence-similarity", "text-ranking")


def fetch(store: ModelStore, spec: Repository) -> None:
    """Stores a model that is not here. Raises UserError."""
    hub = HubRepository(spec.id)
    if not spec.has_tag:
        spec = replace(spec, quantisation=default_tag(hub.files, _is_encoder(hub)))
    store.fill(spec, _Source(hub, spec).write)


def _is_encoder(hub: HubRepository) -> bool:
    """Tells an embedding model or a reranker before its weights are fetched."""
    if hub.gguf_architecture in ENCODER_ARCHITECTURES:
        return True
    if any(name.lower().endswith(".gguf") for name in hub.files):
        # Some have a chat model's architecture, and many of those repositories name no task.
        name = hub.id.partition("/")[2].lower()
        return hub.task in _ENCODER_TASKS or "embedding" in name or "rerank" in name
    with tempfile.TemporaryDirectory(prefix="sdcpd-") as folder:
        if "config.json" in hub.files:
            hub.download("config.json", Path(folder))
        return is_encoder_checkpoint(Path(folder))


def update(store: ModelStore, spec: Repository) -> None:
    """Replaces a stored model if it has changed on the hub, or is damaged here.

    A sound model stays as it is while the hub cannot say, so that a pull works offline too. If only
    its projector is missing, damaged or outdated, only that is fetched.
    """
    stored = store.stored_as(spec)
    try:
        source = _Source(HubRepository(spec.id), spec, stored)
        is_current = stored is not None and source.is_origin_of(stored)
        if stored and is_current and not source.has_projector_for(stored):
            return
    except UserError as error:
        if not (stored and is_sound(stored.parts[0])):
            raise
        print(f"{spec.name} stays as it is, unchecked for changes. {error}", file=sys.stderr)
        return
    # Another pull may have brought the new version while this one waited for the lock.
    if is_current:
        store.fill_projector(
            spec,
            source.write_projector,
            lambda found: (
                found == stored or (source.is_origin_of(found) and source.has_projector_for(found))
            ),
        )
    else:
        store.fill(spec, source.write, lambda found: found != stored and source.is_origin_of(found))


def mtp_head_for(spec: Repository, model: str) -> Repository | None:
    """Finds the file in the repository that holds this model's MTP head. Raises UserError."""
    name = choose_mtp_head(HubRepository(spec.id).files, model)
    return replace(spec, quantisation=file_tag(name), has_tag=True) if name else None


def _without_projector(etags: dict[str, str]) -> dict[str, str]:
    return {name: etag for name, etag in etags.items() if not is_projector(name)}


class _Source:
    """The files on the hub that make one model: GGUF files, or a checkpoint to convert."""

    def __init__(self, hub: HubRepository, spec: Repository, stored: Stored | None = None) -> None:
        """An update keeps to the files that `stored` came from, while the hub has those."""
        self._hub = hub
        self._spec = spec
        self._converted_name = f"{spec.id.split('/')[1]}-{spec.quantisation}.gguf"
        self._weights = weight_files(hub.files)
        same = self._ggufs_behind(stored) if stored else None
        self._ggufs = choose_gguf(spec.id, hub.files, spec.quantisation) if same is None else same
        self._projector = self._projector_behind(stored) if self._ggufs else None
        self._settings = [name for name in SETTINGS_FILES if name in hub.files]
        if not (self._ggufs or self._weights):
            raise UserError(
                f"{spec.id} has neither GGUF files nor model*.safetensors; choose another."
            )

    def _ggufs_behind(self, stored: Stored) -> list[str] | None:
        """Returns its files on the hub, none if it was converted, or None if they are gone."""
        origin, files = _without_projector(stored.provenance.etags), self._hub.files
        if self._weights and weight_files(list(origin)):
            return []
        own = [part.name for part in stored.parts]
        same = sorted(f for f in files if (f in origin if origin else f.rpartition("/")[2] in own))
        if len(same) == len(own) and not weight_files(list(origin)):
            return same
        return [] if self._weights and own[0].lower() == self._converted_name.lower() else None

    def _projector_behind(self, stored: Stored | None) -> str | None:
        """Returns the one that `stored` came with while the hub has it, or else the best."""
        origin = stored.provenance.etags if stored else {}
        same = (name for name in origin if is_projector(name) and name in self._hub.files)
        return next(same, None) or choose_projector(self._hub.files, self._ggufs[0])

    def _etags(self) -> dict[str, str]:
        names = self._ggufs or self._settings + self._weights
        if self._projector:
            names = [*names, self._projector]
        return {name: self._hub.etag_of(name) for name in names}

    def is_origin_of(self, stored: Stored) -> bool:
        """Says whether the stored model is sound, and was made from these very files."""
        if not is_sound(stored.parts[0]):
            return False
        # A converted projector cannot be fetched by itself, so it counts as a part of the model.
        if not self._ggufs and stored.has_lost_projector:
            return False
        etags, noted = map(_without_projector, (self._etags(), stored.provenance.etags))
        if noted:
            unused = () if stored.provenance.has_projector else IMAGE_SETTINGS_FILES
            return all(etags.get(n) == noted.get(n) for n in etags | noted if n not in unused)
        # Nothing was noted when this model was stored, so its own files have to tell.
        if self._ggufs:
            return list(etags.values()) == list(map(sha256_of, stored.parts))
        return self._hub.changed_at < stored.parts[0].stat().st_mtime

    def has_projector_for(self, stored: Stored) -> bool:
        """Says whether the hub has a projector of which the stored model lacks a sound copy."""
        if self._projector is None:
            return False
        is_same = stored.provenance.etags.get(self._projector) == self._hub.etag_of(self._projector)
        return not (is_same and is_sound_projector(stored.projector))

    def write(self, downloads: Path, output: Path) -> dict[str, str]:
        print(f"Pulling {self._spec.name}", file=sys.stderr, flush=True)
        # huggingface_hub keeps partial files here when it is killed, and never uses them again.
        shutil.rmtree(downloads / ".cache", ignore_errors=True)
        if self._ggufs:
            self._fetch(self._ggufs, downloads, output)
            self._drop_unsound_projector(output)
        else:
            self._convert(downloads, output)
        return self._etags()

    def _drop_unsound_projector(self, output: Path) -> None:
        """Lets the pull succeed, since the model is still of use for text."""
        path = output / as_stored_projector(self._projector) if self._projector else None
        if path and not is_sound_projector(path):
            notice = f"{self._projector} is damaged or no projector, so it is left out."
            print(notice, file=sys.stderr)
            path.unlink()
            self._projector = None

    def write_projector(self, downloads: Path, output: Path) -> dict[str, str]:
        print(f"Pulling the projector of {self._spec.name}", file=sys.stderr, flush=True)
        self._fetch([], downloads, output)
        self._drop_unsound_projector(output)
        return self._etags()

    def _fetch(self, parts: list[str], downloads: Path, output: Path) -> None:
        """Fetches these parts and the projector. None is moved until all are here, for a resume."""
        targets = {name: name.rpartition("/")[2] for name in parts}
        if self._projector:
            targets[self._projector] = as_stored_projector(self._projector)
        check_space(output, self._bytes_to_fetch(list(targets), downloads))
        fetched = {name: self._hub.download(name, downloads) for name in targets}
        for name, path in fetched.items():
            path.rename(output / targets[name])

    def _convert(self, downloads: Path, output: Path) -> None:
        hub, spec = self._hub, self._spec
        for name in self._settings:
            hub.download(name, (downloads / name).parent)
        try:
            converter = Converter(downloads, spec.quantisation)
        except UserError:
            shutil.rmtree(downloads, ignore_errors=True)  # no later pull could go on from these
            raise
        converted_bytes = space_needed(sum(map(hub.size_of, self._weights)), spec.quantisation)
        check_space(output, self._bytes_to_fetch(self._weights, downloads) + converted_bytes)
        for name in self._weights:
            hub.download(name, downloads)
        converter.convert(output / self._converted_name)

    def _bytes_to_fetch(self, names: list[str], downloads: Path) -> int:
        return sum(self._hub.bytes_to_fetch(name, downloads) for name in names)
