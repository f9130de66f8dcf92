"""Chooses a model's files on the hub, and stores them if they are new or have changed."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from sdcpd.errors import UserError
from sdcpd.models.checkpoint_files import SETTINGS_FILES, weight_files
from sdcpd.models.gguf_names import choose_gguf, default_tag
from sdcpd.models.identity import read_outline
from sdcpd.models.spec import Repository
from sdcpd.models.store import ModelStore, Stored, check_space
from sdcpd.puller.conversion.convert import Converter, space_needed
from sdcpd.puller.hub import HubRepository, sha256_of


def fetch(store: ModelStore, spec: Repository) -> None:
    """Stores a model that is not here. Raises UserError."""
    hub = HubRepository(spec.id)
    if not spec.has_tag:
        spec = replace(spec, quantisation=default_tag(hub.files))
    store.fill(spec, _Source(hub, spec).write)


def update(store: ModelStore, spec: Repository) -> None:
    """Replaces a stored model if it has changed on the hub, or is damaged here.

    A sound model stays as it is while the hub cannot say, so that a pull works offline too.
    """
    stored = store.stored_as(spec)
    try:
        source = _Source(HubRepository(spec.id), spec, stored)
        if stored and source.is_origin_of(stored):
            return
    except UserError as error:
        if not (stored and read_outline(stored.parts[0])):
            raise
        print(f"{spec.name} stays as it is, unchecked for changes. {error}", file=sys.stderr)
        return
    # Another pull may have brought the new version while this one waited for the lock.
    store.fill(spec, source.write, lambda found: found != stored and source.is_origin_of(found))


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
        self._settings = [name for name in SETTINGS_FILES if name in hub.files]
        if not (self._ggufs or self._weights):
            raise UserError(
                f"{spec.id} has neither GGUF files nor model*.safetensors; choose another."
            )

    def _ggufs_behind(self, stored: Stored) -> list[str] | None:
        """Returns its files on the hub, none if it was converted, or None if they are gone."""
        origin, files = stored.provenance.etags, self._hub.files
        if self._weights and weight_files(list(origin)):
            return []
        own = [part.name for part in stored.parts]
        same = sorted(f for f in files if (f in origin if origin else f.rpartition("/")[2] in own))
        if len(same) == len(own) and not weight_files(list(origin)):
            return same
        return [] if self._weights and own[0].lower() == self._converted_name.lower() else None

    def _etags(self) -> dict[str, str]:
        names = self._ggufs or self._settings + self._weights
        return {name: self._hub.etag_of(name) for name in names}

    def is_origin_of(self, stored: Stored) -> bool:
        """Says whether the stored model is sound, and was made from these very files."""
        if read_outline(stored.parts[0]) is None:
            return False
        if stored.provenance.etags:
            return stored.provenance.etags == self._etags()
        # Nothing was noted when this model was stored, so its own files have to tell.
        if self._ggufs:
            return list(self._etags().values()) == list(map(sha256_of, stored.parts))
        return self._hub.changed_at < stored.parts[0].stat().st_mtime

    def write(self, downloads: Path, output: Path) -> dict[str, str]:
        print(f"Pulling {self._spec.name}", file=sys.stderr, flush=True)
        # huggingface_hub keeps partial files here when it is killed, and never uses them again.
        shutil.rmtree(downloads / ".cache", ignore_errors=True)
        if self._ggufs:
            check_space(output, self._bytes_to_fetch(self._ggufs, downloads))
            for path in [self._hub.download(name, downloads) for name in self._ggufs]:
                path.rename(output / path.name)
        else:
            self._convert(downloads, output)
        return self._etags()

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
