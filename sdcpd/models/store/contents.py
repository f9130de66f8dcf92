"""Reads what one model's folder holds, and what lies unfinished beside it."""

import contextlib
import glob
import os
from dataclasses import dataclass
from pathlib import Path

from sdcpd.models.gguf_names import is_stored_projector
from sdcpd.models.provenance import Provenance, read_provenance
from sdcpd.models.soundness import is_sound_projector
from sdcpd.models.spec import GgufFile


@dataclass(frozen=True)
class Stored:
    """A model that the store holds whole."""

    name: str
    parts: list[Path]
    provenance: Provenance
    projector: Path | None = None

    @property
    def place(self) -> Path:
        """The folder that has its files."""
        return self.parts[0].parent

    @property
    def is_imported(self) -> bool:
        return self.place.parent.name == ".imported"

    @property
    def is_from_hub(self) -> bool:
        """Whether a pull can bring it back."""
        return not self.is_imported and self.place.parent.parent.name != ".local"

    @property
    def has_lost_projector(self) -> bool:
        """Whether it was stored with a projector that is now missing or damaged."""
        return self.provenance.has_projector and not is_sound_projector(self.projector)

    @property
    def model_bytes(self) -> int:
        return sum(part.stat().st_size for part in self.parts)

    @property
    def num_bytes(self) -> int:
        return self.model_bytes + (self.projector.stat().st_size if self.projector else 0)


@dataclass(frozen=True)
class Unfinished:
    """What a pull or an import has written so far, whether it still runs or was interrupted."""

    name: str
    place: Path

    @property
    def num_bytes(self) -> int:
        total = 0
        for kind in ("partial", "downloads"):
            for folder, _, names in os.walk(beside(self.place, kind)):
                with contextlib.suppress(FileNotFoundError):  # a running pull has moved on
                    total += sum(os.path.getsize(Path(folder, name)) for name in names)
        return total


def beside(place: Path, kind: str) -> Path:
    """Returns a model's hidden companion: its lock, or a folder of work that is under way."""
    return place.with_name(f".{place.name}.{kind}")


def _ggufs_in(folder: Path) -> list[Path]:
    return matching(folder, "*.[gG][gG][uU][fF]")


def parts_in(folder: Path) -> list[Path]:
    return [path for path in _ggufs_in(folder) if not is_stored_projector(path.name)]


def projectors_in(folder: Path) -> list[Path]:
    return [path for path in _ggufs_in(folder) if is_stored_projector(path.name)]


def matching(folder: Path, pattern: str) -> list[Path]:
    """Lists the matches in order. Unlike `Path.glob`, it bears a folder's removal meanwhile."""
    return sorted(
        folder / name for name in glob.glob(pattern, root_dir=folder, include_hidden=True)
    )


def stored_in(folder: Path) -> Stored | None:
    if not (parts := parts_in(folder)):
        return None
    provenance = read_provenance(folder)
    owner, repository, quantisation = folder.parts[-3:]
    if repository == ".imported":
        name = GgufFile(parts[0]).name
    else:
        name = parts[0].stem if owner == ".local" else f"{owner}/{repository}:{quantisation}"
    return Stored(
        provenance.name or name, parts, provenance, min(projectors_in(folder), default=None)
    )
