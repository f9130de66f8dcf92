"""Files that hold secrets."""

import os
import tempfile
from pathlib import Path


def write_private(path: Path, data: bytes, is_lasting: bool = True) -> None:
    """Writes a file whole or not at all, and readable by this user alone.

    A file that every start writes again need not be `is_lasting`, and then no disk is waited for.
    """
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
        if is_lasting:
            file.flush()
            os.fsync(file.fileno())
    os.replace(file.name, path)
