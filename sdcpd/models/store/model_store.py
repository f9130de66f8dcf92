"""Finds, lists, adds and removes stored models by their names."""

import contextlib
import difflib
import errno
import hashlib
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from sdcpd.errors import TransientError, UserError
from sdcpd.models.aliases import AliasStore
from sdcpd.models.checkpoint_files import files_to_convert
from sdcpd.models.copies import Copy, as_copy
from sdcpd.models.gguf_names import as_stored_projector
from sdcpd.models.identity import ModelFile, identify, is_draft_head
from sdcpd.models.lora import with_adapter
from sdcpd.models.projector import ProjectorFile, identify_projector
from sdcpd.models.provenance import Provenance, read_provenance, write_provenance
from sdcpd.models.soundness import read_projector_header
from sdcpd.models.spec import Folder, GgufFile, Repository, Spec, parse_hub_spec
from sdcpd.models.stamps import FileStamp, stamps_of
from sdcpd.models.store.contents import (
    Stored,
    Unfinished,
    beside,
    matching,
    parts_in,
    projectors_in,
    stored_in,
)
from sdcpd.models.store.filling import (
    check_space,
    filling,
    finish_replacing,
    flush,
    locked,
    naming_files_in,
    put_in_place,
)

# An imported model's name, with a suffix, must fit in that of a folder, where this spells a slash.
MAX_NAME_BYTES = 240
_SLASH = "%2F"

AnySpec = TypeVar("AnySpec", bound=Spec)
# Gets a folder for downloads, which outlives an interrupted pull for the next to use, and an empty
# folder in which to leave the model's files. Returns the hub's tags for what they were made from.
Write = Callable[[Path, Path], dict[str, str]]


class ModelStore:
    """The stored models, to fill, list and remove. Several processes may use one store at once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.aliases = AliasStore(root)

    def version(self) -> tuple[FileStamp, ...]:
        """Returns a value that changes whenever sdcpd changes the store, in two system calls."""
        try:
            return stamps_of([self._root / "changes"]) + self.aliases.version()
        except OSError:
            return self.aliases.version()

    def settled(self, spec: AnySpec) -> AnySpec:
        """Fills in a quantisation that was left open with the first that was stored, if any was."""
        if not isinstance(spec, Repository | Folder) or spec.has_tag:
            return spec
        try:
            usual = self._place(spec)
        except OSError:  # The folder to convert has gone, which loading it will say.
            return spec
        folders = matching(usual.parent, "[!.]*")
        stored = filter(None, map(stored_in, folders))
        first = min(
            (each for each in stored if not is_draft_head(each.parts[0])),
            key=lambda each: (each.provenance.arrival, each.place != usual, each.place),
            default=None,
        )
        return replace(spec, quantisation=first.place.name, has_tag=True) if first else spec

    def find(self, spec: Spec) -> Path | None:
        """Returns the model's first file, or None if it must be pulled. Never uses the network."""
        if isinstance(spec, GgufFile):
            return spec.path
        return min(parts_in(self._place(self.settled(spec))), default=None)

    def recover(self, spec: Repository) -> None:
        """Puts a model back if a pull was killed between taking it away and adding the new one."""
        for folder in self._place(spec).parent.glob(".*.replaced"):
            place = folder.with_name(folder.stem[1:])
            with self._changing(place, spec.name, "put back"):
                finish_replacing(place)

    def stored_as(self, spec: Repository | Folder) -> Stored | None:
        return stored_in(self._place(self.settled(spec)))

    def stored(self) -> list[Stored]:
        patterns = ("v1/.imported/[!.]*", "v1/*/*/[!.]*")
        folders = (folder for each in patterns for folder in matching(self._root, each))
        return list(filter(None, map(stored_in, folders)))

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
            is_imported = repository == ".imported"
            name = place.name.replace(_SLASH, "/") if is_imported else f"{repository}:{place.name}"
            found.append(Unfinished(name, place))
        return [each for each in found if each.num_bytes]

    def identify_file(self, path: Path, name: str) -> ModelFile:
        return identify(path, name, self._root / "digests")

    def with_adapter(self, model: ModelFile, lora: str, scale: float) -> ModelFile:
        return with_adapter(model, lora, scale, self._root / "digests")

    def identify_projector(self, path: Path) -> ProjectorFile:
        return identify_projector(path, self._root / "digests")

    def named(self, name: str) -> Stored | None:
        """Finds a model by its whole name only, since a short one might stand for another."""
        models, bare = self.stored(), name.removesuffix(":latest")
        matches = [
            *(model for model in models if model.name in (name, bare)),
            *(model for model in models if model.name.lower() in (name.lower(), bare.lower())),
            *(m for m in models if {bare, f"{bare}:latest"} & set(m.provenance.spellings)),
        ]
        if matches or (spec := parse_hub_spec(name)) is None:
            return next(iter(matches), None)
        # A name without a quantisation means the usual one here, and not the first that was stored.
        # Otherwise a repeated removal would take one quantisation after another.
        return stored_in(self._place(spec))

    def remove(self, name: str, waits: bool = True) -> int:
        """Deletes a model or an unfinished pull, and returns the bytes freed.

        While the model is being pulled, it either `waits` or raises TransientError.
        A daemon that has the model loaded keeps its copy until the running answers have ended.
        Weights on which aliases stand are kept for those, and then no bytes are freed.
        """
        unfinished = {model.name.lower(): model for model in self.unfinished()}
        if (model := self.named(name) or unfinished.get(name.lower())) is None:
            names = {each.name.lower(): each.name for each in self.stored()}
            nearest = difflib.get_close_matches(name.lower(), [*names, *unfinished], n=1)
            if nearest:
                hint = f"Did you mean {names.get(nearest[0], nearest[0])}?"
            else:
                hint = "`sdcpd models` lists them."
            raise UserError(f"No stored model is named {name}. {hint}")
        num_bytes = model.num_bytes
        place = model.place
        keeping: contextlib.AbstractContextManager[bool] = contextlib.nullcontext(False)
        if isinstance(model, Stored):
            keeping = self.aliases.keeping(
                model.name, model.parts[0], model.provenance.copy_of, not model.is_from_hub
            )
        with (
            self._changing(place, name, "removed", waits),
            filling(place) as doomed,
            keeping as is_kept,
        ):
            # Moving it before it is deleted means that no half of it ever looks whole.
            for folder in (place, beside(place, "downloads"), beside(place, "replaced")):
                if folder.exists():
                    folder.rename(doomed / folder.name)
        return 0 if is_kept else num_bytes

    def check_import(self, name: str, num_bytes: int) -> None:
        """Raises UserError unless a model of this size can be imported under this name."""
        place = self._imported_place(name)
        if place.exists() or name in (model.name for model in self.stored()):
            raise UserError(
                f"{name} is stored already. `sdcpd models remove {shlex.quote(name)}` deletes it, "
                "and --name gives the new copy another name."
            )
        # An import takes over the room of one that was killed.
        num_bytes -= Unfinished(name, place).num_bytes
        check_space(next(filter(os.path.isdir, place.absolute().parents)), num_bytes, "import")

    def add(
        self,
        parts: Mapping[str, BinaryIO | Copy],
        projector: BinaryIO | None = None,
        provenance: Provenance | None = None,
    ) -> str:
        """Imports the files of one model, by their names in the store. Returns the model's name.

        That is the name in `provenance`, or else the first file's.
        """
        files = {name: as_copy(part) for name, part in parts.items()}
        if projector:
            # In Ollama's store it has no suffix.
            stem = as_stored_projector(projector.name).removesuffix(".gguf")
            files[f"{stem}.gguf"] = as_copy(projector)
        provenance = provenance or Provenance()
        name = provenance.name or GgufFile(Path(min(parts))).name
        if not min(parts).endswith(".gguf"):
            raise UserError(f"{min(parts)} must have a name such as model.gguf.")
        place = self._imported_place(name)
        with self._changing(place, name, f"stored in {self._root}"), filling(place) as output:
            self.check_import(name, sum(file.num_bytes for file in files.values()))
            for part, file in files.items():
                file.write(output / part)
            noted = msgspec.structs.replace(provenance, name=name, arrival=self.last_arrival() + 1)
            put_in_place(output, place, noted)
        # Its digest is taken now, so that the first request need not wait for that.
        self.identify_file(place / min(parts), name)
        return name

    def _imported_place(self, name: str) -> Path:
        folder = name.replace("/", _SLASH)
        if not name.isprintable() or name[:1] in ("", ".") or len(folder.encode()) > MAX_NAME_BYTES:
            raise UserError(
                f"{name!r} cannot be a model's name, which is printable, does not begin with a dot "
                f"and has 1 to {MAX_NAME_BYTES} bytes. Give another with --name."
            )
        return self._root / "v1" / ".imported" / folder

    def identify(self, spec: Spec) -> ModelFile:
        """Reads the facts about a model that is here. Raises UserError if it must be pulled."""
        spec = self.settled(spec)
        path = self.find(spec)
        if path is None:
            raise UserError(f"{spec.name} is not pulled yet; run `sdcpd pull {spec.name}`.")
        return self.identify_file(path, spec.name)

    def fill(
        self,
        spec: Repository | Folder,
        write: Write,
        is_current: Callable[[Stored], bool] = lambda stored: True,
    ) -> None:
        """Stores a model, unless one is there that `is_current`. Raises UserError.

        An old version stays in use until the new one is whole.
        """
        place = self._place(spec)
        downloads = beside(place, "downloads")
        with self._changing(place, spec.name, f"stored in {self._root}"):
            old = stored_in(place)
            if old and is_current(old):
                return
            with filling(place) as output:
                etags = write(downloads, output)
                name = spec.prefix + spec.name if isinstance(spec, Repository) else ""
                new = Provenance(name=name, arrival=self.last_arrival() + 1)
                provenance = old.provenance if old else new
                put_in_place(output, place, msgspec.structs.replace(provenance, etags=etags))
            shutil.rmtree(downloads, ignore_errors=True)

    def fill_projector(
        self, spec: Repository, write: Write, is_wanted: Callable[[Stored], bool]
    ) -> None:
        """Gives a stored model a projector, or a newer one, if that `is_wanted`. Raises UserError.

        The model's own files are not touched, so their digest and saved KV stay valid. If `write`
        leaves no projector, nothing changes.
        """
        place = self._place(spec)
        downloads = beside(place, "downloads")
        with self._changing(place, spec.name, f"stored in {self._root}"):
            old = stored_in(place)
            if not (old and is_wanted(old)):
                return
            with filling(place) as output:
                etags = write(downloads, output)
                if (written := min(projectors_in(output), default=None)) is None:
                    return
                with naming_files_in(output):
                    read_projector_header(written)
                flush(output)
                new = written.replace(place / written.name)
            for outdated in set(projectors_in(place)) - {new}:
                outdated.unlink()
            noted = msgspec.structs.replace(old.provenance, etags=etags, has_projector=True)
            write_provenance(place, noted)
            shutil.rmtree(downloads, ignore_errors=True)

    def note_spelling(self, spec: Repository, spelling: str) -> None:
        """Has a stored model listed as a pull has just spelled it. Raises UserError."""
        spec = self.settled(spec)
        place = self._place(spec)

        def noted(old: Provenance) -> Provenance:
            named = msgspec.structs.replace(old, name=old.name or spec.prefix + spec.name)
            return named.with_spelling(spelling)

        if noted(before := read_provenance(place)) != before:
            with self._changing(place, spec.name, "listed under this name"):
                write_provenance(place, noted(read_provenance(place)))

    def last_arrival(self) -> int:
        return max((model.provenance.arrival for model in self.stored()), default=0)

    @contextlib.contextmanager
    def _changing(self, place: Path, name: str, outcome: str, waits: bool = True) -> Iterator[None]:
        """Holds a model's lock, and afterwards makes `version` change.

        An OSError becomes a UserError that says "`name` could not be `outcome`".
        """
        try:
            with locked(place, name, waits):
                yield
                # A full disk must not fail a removal, and a daemon notices a missing file anyway.
                with contextlib.suppress(OSError), (self._root / "changes").open("ab") as changes:
                    changes.write(b".")
        except OSError as error:
            kind = TransientError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UserError
            raise kind(f"{name} could not be {outcome}: {error}") from None

    def _place(self, spec: Repository | Folder) -> Path:
        """Returns the folder in which the model lies, or would lie."""
        if isinstance(spec, Repository):
            return self._root / "v1" / spec.id.lower() / spec.quantisation
        # Named after the files' sizes and times, so that a changed folder is converted again.
        stats = sorted(
            (p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files_to_convert(spec.path)
        )
        version = hashlib.sha256(repr((spec.path, stats)).encode()).hexdigest()[:16]
        return self._root / "v1" / ".local" / version / spec.quantisation
