"""Tries a model's ways back, since llama.cpp has more kinds of memory than we can test."""

import numpy as np

from sdcpd.engine.model import Chunk, ModelFailed
from sdcpd.engine.rollback.checkpoints import CheckpointedModel
from sdcpd.protocol.sampling import Logits


def comes_back_whole(model: CheckpointedModel, can_drop_last_row: bool) -> bool:
    """Checks that each way back to a position gives its logits. Sequences 0 and 1 must be empty."""

    def logits_after(sequence: int, length: int) -> Logits:
        if model.truncate(sequence, length) != length:
            raise ModelFailed("a position was lost")
        return model.forward([Chunk(sequence, length, [7], 1)])[0]

    try:
        model.forward([Chunk(0, 0, [1, 2, 3, 4], 0)])
        model.forward([Chunk(0, 4, [5], 0)])
        model.keep_end(0)
        expected = logits_after(0, 5)
        saved = (model.save(0, 0, 2), model.save_checkpoint(0, 2, 5))
        model.share_prefix(0, 1, 5)
        results = [logits_after(1, 5), logits_after(0, 5)]
        model.truncate(1, 0)
        if not (saved[0] and saved[1] and model.load(1, saved[0])):
            return False
        model.load_checkpoint(1, 5, saved[1])
        results.append(logits_after(1, 5))
        if can_drop_last_row:
            model.truncate(1, 0)
            model.forward([Chunk(1, 0, [1, 2, 3, 4], 0)])
            model.forward([Chunk(1, 4, [5, 6], 0)])
            results.append(logits_after(1, 5))
    except ModelFailed:
        return False
    finally:
        model.truncate(0, 0)
        model.truncate(1, 0)
    # llama.cpp's own kernels round differently in another batch, but by far less than this.
    allowed = 0 if model.capabilities.is_exact else 0.1 * np.std(expected)
    return all(np.std(result - expected) <= allowed for result in results)
