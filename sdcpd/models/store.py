"""The folder where pulled models live.

`v1/<owner>/<repo>/<QUANT>/` holds one model's GGUF file or files. It is filled under another name
and renamed when whole, so a folder with that name is always complete. Converted folders have
`.local/<hash>` for their owner and repository; imported files lie in `v1/.imported/<name>/`.

Beside that folder, `.<QUANT>.partial` is the one being filled and `.<QUANT>.downloads` holds what
was fetched so far. Only the holder of `.<QUANT>.lock` changes any of the three.
"""

import contextlib
import difflib
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from sdcpd.errors import UserError
from sdcpd.models.checkpoint_files import files_to_convert
from sdcpd.models.gguf_header import read_header
from sdcpd.models.identity import ModelFile, identify
from sdcpd.models.spec import Folder, GgufFile, Repository, Spec

LOCK_WAIT_S = 6 * 3600
SPARE_BYTES = 100_000_000


@dataclass(frozen=True)
class Stored:
    """A model that the store holds whole."""

    name: str
    parts: list[Path]

    @property
    def place(self) -> Path:
        return self.parts[0].parent

    @property
    def is_imported(self) -> bool:
        return self.place.parent.name == ".imported"

    @property
    def num_bytes(self) -> int:
        return sum(part.stat().st_size for part in self.parts)


@dataclass(frozen=True)
class Unfinished:
    """What a pull or an import has written so far, whether it still runs or was interrupted."""

    name: str
    place: Path

    @property
    def num_bytes(self) -> int:
        total = 0
        for kind in ("partial", "downloads"):
            for folder, _, names in os.walk(_beside(self.place, kind)):
                with contextlib.suppress(FileNotFoundError):  # a running pull has moved on
                    total += sum(os.path.getsize(Path(folder, name)) for name in names)
        return total


def _beside(place: Path, kind: str) -> Path:
    return place.with_name(f".{place.name}.{kind}")


def _ggufs_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.[gG][gG][uU][fF]"))


class ModelStore:
    """The stored models, to fill, list and remove. Several processes may use one store at once."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, spec: Spec) -> Path | None:
        """Returns the model's first file, or None if it must be pulled. Never uses the network."""
        if isinstance(spec, GgufFile):
            return spec.path
        return min(_ggufs_in(self._place(spec)), default=None)

    def stored(self) -> list[Stored]:
        imported = map(_ggufs_in, sorted(self._root.glob("v1/.imported/[!.]*")))
        models = [Stored(GgufFile(parts[0]).name, parts) for parts in imported if parts]
        for folder in sorted(self._root.glob("v1/*/*/[!.]*")):
            owner, repository, quantisation = folder.parts[-3:]
            if parts := _ggufs_in(folder):
                name = f"{owner}/{repository}:{quantisation}"
                models.append(Stored(parts[0].stem if owner == ".local" else name, parts))
        return models

    def unfinished(self) -> list[Unfinished]:
        places = {
            folder.with_name(folder.stem.removeprefix("."))
            for parent in ("v1/*/*", "v1/.imported")
            for kind in ("partial", "downloads")
            for folder in self._root.glob(f"{parent}/.?*.{kind}")
        }
        found = []
        for place in sorted(places):
            repository = place.parent.relative_to(self._root / "v1").as_posix()
            name = place.name if repository == ".imported" else f"{repository}:{place.name}"
            found.append(Unfinished(name, place))
        return [each for each in found if each.num_bytes]

    def identify_file(self, path: Path, name: str) -> ModelFile:
        return identify(path, name, self._root / "digests")

    def remove(self, name: str) -> int:
        """Deletes a model or an unfinished pull, and returns the bytes freed.

        A daemon that has the model loaded keeps its copy.
        """
        removable: list[Unfinished | Stored] = [*self.unfinished(), *self.stored()]
        names = {model.name.lower(): model for model in removable}
        if (model := names.get(name.lower())) is None:
            nearest = difflib.get_close_matches(name.lower(), names, n=1)
            if nearest:
                hint = f"Did you mean {names[nearest[0]].name}?"
            else:
                hint = "`sdcpd models` lists them."
            raise UserError(f"No stored model is named {name}. {hint}")
        num_bytes = model.num_bytes
        place = model.place
        with _locked(place, name, "removed"), _filling(place) as unnamed:
            # Moving it before it is deleted means that no half of it ever looks whole.
            for folder in (place, _beside(place, "downloads")):
                if folder.exists():
                    folder.rename(unnamed / folder.name)
        return num_bytes

    def add(self, parts: Mapping[str, BinaryIO]) -> str:
        """Imports the open files of one model, by their names. Returns the model's name."""
        name = GgufFile(Path(min(parts))).name
        place = self._root / "v1" / ".imported" / name
        if not min(parts).endswith(".gguf") or name[:1] in ("", "."):
            raise UserError(f"{min(parts)} must have a name such as model.gguf.")
        with _locked(place, name, f"stored in {self._root}"), _filling(place) as output:
            if place.exists():
                raise UserError(
                    f"{name} is stored already. `sdcpd models remove {name}` deletes it."
                )
            check_space(output, sum(os.fstat(file.fileno()).st_size for file in parts.values()))
            for part, source in parts.items():
                with (output / part).open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            self.identify_file(output / min(parts), name)
            _finish(output, place)
        return name

    def identify(self, spec: Spec) -> ModelFile:
        """Reads the facts about a model that is here. Raises UserError if it must be pulled."""
        path = self.find(spec)
        if path is None:
            raise UserError(f"{spec.name} is not pulled yet; run `sdcpd pull {spec.name}`.")
        return self.identify_file(path, spec.name)

    def fill(self, spec: Repository | Folder, write: Callable[[Path, Path], None]) -> None:
        """Stores a model, unless another process does so first. Raises UserError.

        `write` gets a folder for downloads, which outlives an interrupted pull for the next to
        use, and an empty folder in which to leave the model's files.
        """
        place = self._place(spec)
        downloads = _beside(place, "downloads")
        with _locked(place, spec.name, f"stored in {self._root}"):
            if self.find(spec):
                return
            with _filling(place) as output:
                write(downloads, output)
                _finish(output, place)
            shutil.rmtree(downloads, ignore_errors=True)

    def _place(self, spec: Repository | Folder) -> Path:
        if isinstance(spec, Repository):
            return self._root / "v1" / spec.id.lower() / spec.quantisation
        # Named after the files' sizes and times, so that a changed folder is converted again.
        stats = sorted(
            (p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files_to_convert(spec.path)
        )
        version = hashlib.sha256(repr((spec.path, stats)).encode()).hexdigest()[:16]
        return self._root / "v1" / ".local" / version / spec.quantisation


@contextlib.contextmanager
def _filling(place: Path) -> Iterator[Path]:
    """Gives an empty folder beside `place`, and deletes it unless `_finish` has renamed it."""
    output = _beside(place, "partial")
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    try:
        yield output
    finally:
        shutil.rmtree(output, ignore_errors=True)


def _finish(output: Path, place: Path) -> None:
    for path in output.iterdir():
        read_header(path)
        with path.open("rb") as file:
            os.fsync(file.fileno())
    output.rename(place)


@contextlib.contextmanager
def _locked(place: Path, name: str, outcome: str) -> Iterator[None]:
    """Holds a model's lock. An OSError becomes a UserError: `name` could not be `outcome`."""
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(_beside(place, "lock"), timeout=LOCK_WAIT_S)
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            print(f"Waiting for another pull of {name}", file=sys.stderr, flush=True)
            held = lock.acquire()
        with held:
            yield
    except OSError as error:
        raise UserError(f"{name} could not be {outcome}: {error}") from None


def check_space(folder: Path, needed_bytes: int) -> None:
    """Raises UserError unless the folder's disk has this much room, and some to spare."""
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < needed_bytes + SPARE_BYTES:
        raise UserError(
            f"This pull needs {(needed_bytes + SPARE_BYTES) / 1e9:.1f} GB while it runs, but the "
            f"disk of {folder.parent} has {free_bytes / 1e9:.1f} GB free. Free some space, or set "
            "SDCPD_MODELS_DIR to a folder on another disk."
        )
