"""Picks cells out of a sequence that llama.cpp has saved.

llama.cpp can copy cells only by their position, and with M-RoPE all of an image's have the same
one. They may be a hundred megabytes, which must be cut up to go into the prefix cache's blocks. The
layout is that of `state_write` in llama-kv-cache.cpp, so a new pin has to look there again.
"""

import struct

import numpy as np

# A mark, the sequence, and the counts of streams and of cells.
_HEADER = struct.Struct("=4I")
_CELL = np.dtype([(name, "i4") for name in ("position", "num_ids", "x", "y", "token", "id")])
# Whether values are transposed, the count of layers, and how keys and values are rotated.
_LAYOUT = struct.Struct("=4I")
# A layer's type, and the size of a cell's row in it.
_ROWS = struct.Struct("=iQ")
# For transposed values: the type, the size of one number, and how many a cell has.
_COLUMNS = struct.Struct("=iII")


def num_cells_in(saved: bytearray) -> int:
    return int(_HEADER.unpack_from(saved)[-1])


def pick_cells(saved: bytearray, start: int, end: int) -> bytes:
    """Returns the saved form of cells [start, end), counted in the order of the text."""
    *mark, num_cells = _HEADER.unpack_from(saved)
    cells = np.frombuffer(saved, _CELL, num_cells, _HEADER.size)
    picked = np.lexsort((cells["x"], cells["y"], cells["position"]))[start:end]
    parts: list[bytes | bytearray] = [_HEADER.pack(*mark, len(picked)), cells[picked].tobytes()]
    offset = _HEADER.size + cells.nbytes

    def copy_header(header: struct.Struct) -> tuple[int, ...]:
        nonlocal offset
        parts.append(saved[offset : offset + header.size])
        offset += header.size
        return header.unpack(parts[-1])

    def copy_cells(num_lines: int, cell_bytes: int) -> None:
        nonlocal offset
        data = np.frombuffer(saved, np.uint8, num_lines * num_cells * cell_bytes, offset)
        parts.append(data.reshape(num_lines, num_cells, cell_bytes)[:, picked].tobytes())
        offset += data.nbytes

    is_transposed, num_layers, *_ = copy_header(_LAYOUT)
    for _ in range(num_layers if is_transposed else 2 * num_layers):
        copy_cells(1, copy_header(_ROWS)[1])
    for _ in range(num_layers if is_transposed else 0):
        _, number_bytes, width = copy_header(_COLUMNS)
        copy_cells(width, number_bytes)
    # A hybrid's recurrent part follows, which says that it holds nothing.
    return b"".join((*parts, saved[offset:]))
