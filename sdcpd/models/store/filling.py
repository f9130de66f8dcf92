"""The steps by which a model's folder is filled or replaced, so that no half of it is ever seen."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from sdcpd.errors import TransientError, UserError
from sdcpd.models.gguf_names import part_paths
from sdcpd.models.provenance import Provenance, write_provenance
from sdcpd.models.soundness import read_model_headers, read_projector_header
from sdcpd.models.store.contents import beside, parts_in, projectors_in

LOCK_WAIT_S = 6 * 3600
SPARE_BYTES = 100_000_000


@contextlib.contextmanager
def filling(place: Path) -> Iterator[Path]:
    """Gives an empty folder beside `place`, and deletes it unless `put_in_place` has renamed it."""
    output = beside(place, "partial")
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    try:
        yield output
    finally:
        shutil.rmtree(output, ignore_errors=True)


def put_in_place(output: Path, place: Path, provenance: Provenance) -> None:
    """Checks the model in `output`, and puts it in the place of any that was there."""
    parts, projectors = parts_in(output), projectors_in(output)
    with naming_files_in(output):
        read_model_headers(part_paths((parts or projectors)[0]))
        if not parts:
            raise UserError(f"{projectors[0]} is named as a projector is. Give it another name.")
        for projector in projectors:
            read_projector_header(projector)
    flush(output)
    write_provenance(output, msgspec.structs.replace(provenance, has_projector=bool(projectors)))
    try:
        if place.exists():
            place.rename(beside(place, "replaced"))
        output.rename(place)
    finally:
        finish_replacing(place)


@contextlib.contextmanager
def naming_files_in(output: Path) -> Iterator[None]:
    """Takes the folder out of an error. It is about to go, and users know a file by its name."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace(f"{output}/", "")) from None


def flush(output: Path) -> None:
    for path in output.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def finish_replacing(place: Path) -> None:
    """Deletes an old version, or puts it back if the new one never arrived."""
    replaced = beside(place, "replaced")
    if replaced.exists() and not place.exists():
        replaced.rename(place)
    shutil.rmtree(replaced, ignore_errors=True)


def locked(place: Path, name: str, waits: bool) -> contextlib.AbstractContextManager[object]:
    """Takes a model's lock. If another holds it, this either `waits` or raises TransientError."""
    place.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(beside(place, "lock"), timeout=LOCK_WAIT_S)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        if not waits:
            raise TransientError(f"{name} is being pulled. Try again afterwards.") from None
        print(f"Waiting for another pull of {name}", file=sys.stderr, flush=True)
        return lock.acquire()


def check_space(folder: Path, needed_bytes: int, work: str = "pull") -> None:
    """Raises UserError unless the folder's disk has this much room, and some to spare."""
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < needed_bytes + SPARE_BYTES:
        raise TransientError(
            f"This {work} needs {(needed_bytes + SPARE_BYTES) / 1e9:.1f} GB while it runs, but the "
            f"disk of {folder} has {free_bytes / 1e9:.1f} GB free. Free some space, or set "
            "`models_dir` to a folder on another disk."
        )
