"""A generated chat model, whose text is nonsense that costs a server what real text would."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from sdcpd.generated.families import FAMILIES, Sizes, describe
from sdcpd.generated.vocabulary import MARKERS, byte_spellings, words
from sdcpd.generated.weights import Values, write_weights

# Against the layers' outputs. With much less, greedy text falls into a loop of a few tokens, and
# with much more, the context would no longer count.
EMBEDDING_DEVIATION = 2.0
# The largest of N normal logits lie about 1 / sqrt(2 ln N) of their deviation apart. At this many
# nats apart, the likeliest token has 0.6 on average, much as in a real model.
TOP_LOGITS_GAP = 2.0
# The markers and the bytes, which come first.
NUM_UNUSED_TOKENS = len(MARKERS) + len(byte_spellings())


@dataclass(frozen=True)
class GeneratedModel:
    """It writes only letters and spaces unless a grammar forces it, and never ends an answer."""

    architecture: str
    sizes: Sizes
    num_tokens: int
    context: int
    kind: GGMLQuantizationType = GGMLQuantizationType.Q8_0
    # Noise in the output matrix, as a share of it. It makes a draft model that mostly agrees.
    blur: float = 0.0
    embedding_deviation: float = EMBEDDING_DEVIATION
    # Control tokens for around an image. They take the place of the vocabulary's last words.
    boundaries: tuple[str, ...] = ()

    def write(self, path: Path) -> Path:
        writer = GGUFWriter(path, self.architecture)
        family = FAMILIES[self.architecture]
        shapes = describe(writer, family, self.sizes, self.num_tokens, self.context)
        words(self.num_tokens, self.boundaries).write(writer)
        embedding = (self.num_tokens, self.sizes.hidden)
        shapes = {"token_embd.weight": embedding, "output.weight": embedding} | shapes
        write_weights(writer, shapes, 0, lambda name: self.kind, self._edit)
        return path

    def _edit(self, name: str, values: Values) -> None:
        if name == "token_embd.weight":
            values *= self.embedding_deviation / values.std()
        elif name == "output.weight":
            deviation = TOP_LOGITS_GAP * math.sqrt(2 * math.log(self.num_tokens) / values.shape[1])
            values *= deviation / values.std()
            if self.blur:
                noise = np.random.default_rng(1).standard_normal(values.shape, np.float32)
                values += self.blur * deviation * noise
            # A logit of zero is far below the largest, so no marker or lone byte is ever chosen.
            values[:NUM_UNUSED_TOKENS] = values[len(values) - len(self.boundaries) :] = 0
