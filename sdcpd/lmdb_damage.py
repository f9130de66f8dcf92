"""Checks an LMDB file before LMDB is given it.

LMDB maps its file and trusts every page, so a file that was cut short or overwritten kills the
process with a signal, either at once or when the bad page is first used.
"""

import errno
from pathlib import Path

import lmdb.verify

DATA_FILE = "data.mdb"


def find_damage(folder: Path) -> str | None:
    """Returns the first fault in the structure of the folder's database, if it has a database.

    Only the pages in use are read, and with plain reads. LMDB has no checksums, so the caller
    must still distrust keys and values. Raises OSError if the file cannot be checked now.
    """
    try:
        faults = lmdb.verify.verify(str(folder / DATA_FILE), subdir=False)  # type: ignore[no-untyped-call]
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return str(error)
    except MemoryError:
        raise OSError(errno.ENOMEM, f"there is too little memory to check {folder}") from None
    except Exception as error:  # Any failure to parse the file means the same to the caller.
        return str(error)
    return str(faults[0]) if faults else None
