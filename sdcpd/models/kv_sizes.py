"""The sizes of KV memory on which a model's plan and the engine that loads it must agree."""

from sdcpd.protocol.ladder import M_MAX

MAX_PASS_ROWS = 256
# So many sessions at once may hold the rows of a tile, which can be hundreds of megabytes.
MAX_HELD_TILES = 2
# The size of each type of KV, as a share of float16's.
KV_SHARES = {"f16": 1.0, "q8_0": 34 / 64, "q4_0": 18 / 64}
# Kept before each window, so that a sequence can always go this far back from the furthest that it
# has been. That covers a rejected draft, and an answer whose last tokens return cut differently.
MARGIN_TOKENS = 2 * M_MAX
# llama.cpp allows no more sequences than this, and rounds a number of cells up to such a multiple.
MAX_SEQUENCE_IDS = 256
CELL_STEP = 256
# Where windowed layers keep every token, each sequence has a twin. Saving needs one more.
MAX_TWINNED_SEQUENCES = (MAX_SEQUENCE_IDS - 1) // 2


def num_sequence_ids(window: int, num_sequences: int) -> int:
    """Returns how many sequences to ask llama.cpp for when layers keep only their windows.

    It sets a window aside for each sequence, so unused ones make room for the margins.
    """
    return num_sequences + -(-num_sequences * MARGIN_TOKENS // window)


def num_window_cells(window: int, num_sequences: int, image_rows: int = 0) -> int:
    """Returns how many cells llama.cpp then allocates in each windowed layer."""
    cells = window * num_sequence_ids(window, num_sequences) + max(MAX_PASS_ROWS, image_rows)
    return -(-cells // CELL_STEP) * CELL_STEP
