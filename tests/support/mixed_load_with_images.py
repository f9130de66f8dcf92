"""The mixed load, with images in its prompts. Half of them have the very ids of another."""

import asyncio
from dataclasses import dataclass

import numpy as np

from sdcpd.engine.kv.images import SessionImages
from sdcpd.engine.model import Chunk, ImageRows
from sdcpd.protocol.images import ids_of
from sdcpd.protocol.messages import ImageSpan
from tests.support.mixed_load import END_OF_TURN, PASS_S, MixedLoad
from tests.support.real_engine import feed

# Lines and columns. Blocks of saved KV hold 16 tokens, and a pass beside streams 32 of a prompt.
SHAPES = ((1, 2), (3, 2), (3, 7), (6, 7))


@dataclass(frozen=True)
class Row:
    """One row of a tile, as it stands in a text until the text is given to a session."""

    name: bytes
    shape: tuple[int, int]
    index: int

    @property
    def num_rows(self):
        return self.shape[0] * self.shape[1]


class MixedLoadWithImages(MixedLoad):
    image_rows = 256

    def __init__(self, *arguments, has_grids=False, is_causal=True, **options):
        self._has_grids, self._is_causal = has_grids, is_causal
        super().__init__(*arguments, **options)

    def run(self):
        model = self._loaded.llama
        self._count(model, "save", "saved a part of a tile", self._parts_a_tile)
        return super().run()

    def _parts_a_tile(self, data, sequence, start, end):
        return data and any(s.start < end < s.end for s in self._loaded.llama.images_in(sequence))

    def _tile(self, shape):
        name = self._random.randbytes(32)
        return [Row(name, shape, index) for index in range(shape[0] * shape[1])]

    def _next_text(self):
        chance = self._random
        if len(self._texts) == 1:
            self._texts = [[*self._tokens(9), *self._tile(SHAPES[-1]), *self._message(14)]]
        prompt, answer = super()._next_text()
        prompt = self._without_cut_tile(prompt)
        rows = [row for row in prompt if isinstance(row, Row)]
        if rows and chance.random() < 0.3:
            # Another picture, which has the same ids since they come from its name's first half.
            name = chance.choice(rows).name
            other = name[:16] + chance.randbytes(16)
            prompt = [
                Row(other, each.shape, each.index) if each in rows and each.name == name else each
                for each in prompt
            ]
            self.seen["collision"] += 1
        elif chance.random() < 0.6:
            prompt += [*self._tile(chance.choice(SHAPES)), *self._tokens(2), END_OF_TURN]
        self._texts[-2:] = [prompt, prompt + answer]
        return prompt, answer

    @staticmethod
    def _without_cut_tile(text):
        whole = {r.name for r in text if isinstance(r, Row) and r.index == r.num_rows - 1}
        return [each for each in text if not isinstance(each, Row) or each.name in whole]

    async def _session(self, prompt, answer):
        spans = [
            ImageSpan(
                name=row.name,
                start=start,
                num_rows=row.num_rows,
                columns=row.shape[1] if self._has_grids else None,
                is_causal=self._is_causal,
            )
            for start, row in enumerate(prompt)
            if isinstance(row, Row) and row.index == 0
        ]
        ids = [
            ids_of(each.name[:16], each.num_rows)[each.index] if isinstance(each, Row) else each
            for each in prompt
        ]
        await super()._session(ids, answer, SessionImages(spans, self._fetch) if spans else None)

    def _rows_of(self, span):
        shape = (span.num_rows, self._alone.row_width)
        return np.random.default_rng(list(span.name)).standard_normal(shape, np.float32)

    async def _fetch(self, span):
        await asyncio.sleep(self._random.choice((0, 3 * PASS_S)))
        return self._rows_of(span)

    def _logits_alone(self, text, images):
        logits, start = np.zeros((len(text), self._alone.vocabulary_size), np.float32), 0
        for span in images.spans if images else ():
            if start < span.start:
                feed(self._alone, text[start : span.start], 256, start=start)
            image = ImageRows(span, self._rows_of(span))
            self._alone.forward([Chunk(0, span.start, text[span.start : span.end], 0, image=image)])
            start = span.end
        logits[start:] = feed(self._alone, text[start:], 256, start=start)
        return logits
