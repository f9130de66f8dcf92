"""Checks an LMDB file before LMDB is given it, and says how much of it to map.

LMDB maps its file and trusts every page, so a file that was cut short or overwritten kills the
process with a signal, either at once or when the bad page is first used.
"""

import errno
import resource
from pathlib import Path

import lmdb.verify

DATA_FILE = "data.mdb"
# After any other error LMDB has dropped the transaction, and the file is as it was before.
DAMAGE_ERRORS = (
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
)
# The share of a limited address space by which one database may grow.
ADDRESS_SPACE_SHARE = 1 / 16


def find_damage(folder: Path) -> str | None:
    """Returns the first fault in the structure of the folder's database, if it has a database.

    Only the pages in use are read, and with plain reads. LMDB has no checksums, so the caller
    must still distrust keys and values. Raises OSError if the file cannot be checked now.
    """
    try:
        faults = lmdb.verify.verify(str(folder / DATA_FILE), subdir=False)  # type: ignore[no-untyped-call]
    except FileNotFoundError:
        return None
    except OSError:  # A read that fails says nothing about the bytes.
        raise
    except MemoryError:
        raise OSError(errno.ENOMEM, f"there is too little memory to check {folder}") from None
    except Exception as error:  # Any failure to parse the file means the same to the caller.
        return str(error)
    return str(faults[0]) if faults else None


def map_size(folder: Path, wanted_bytes: int) -> int:
    """Returns how large the folder's database may become.

    LMDB maps that much at once. This takes no memory, but it counts against `ulimit -v`.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return wanted_bytes
    held_bytes = sum(path.stat().st_size for path in folder.glob(DATA_FILE))
    return min(wanted_bytes, held_bytes + round(ADDRESS_SPACE_SHARE * limit))
