"""A model whose output is known: each distribution is a table entry picked by the whole prefix."""

import functools
import itertools

import numpy as np

from sdcpd.engine.model import Capabilities, Chunk, ModelFailed
from sdcpd.models.kv_sizes import MAX_PASS_ROWS
from sdcpd.protocol.messages import Sampling
from tests.support import plain_sampling

WIDTH = 16
STOP = 0
STATES = 4093
# A row of an image counts as the token that is its first number.
ROW_WIDTH = 2


@functools.cache
def logit_table(noise=0.0):
    """With `noise`, a drafter's: the larger, the more often it disagrees with the target."""
    table = 2 * np.random.default_rng(1).standard_normal((STATES, WIDTH))
    table += noise * np.random.default_rng(2).standard_normal(table.shape)
    table[:, STOP] -= 3
    return table.astype(np.float32)


def state_of(tokens, state=1):
    """Far more states than table entries, so that greedy output does not fall into a cycle."""
    for token in tokens:
        state = (48271 * state + token + 7) % (2**31 - 1)
    return state


def logits_after(tokens, noise=0.0):
    return logit_table(noise)[state_of(tokens) % STATES]


def allowed_after(grammar, output):
    """What a toy grammar, which is any text, allows next: now one token, and now about half."""
    state = state_of(output, state_of(grammar.encode()))
    bits = 1 << state % WIDTH
    if state % 3:
        bits |= state >> 8
    return np.array([bool(bits >> token & 1) for token in range(WIDTH)])


class ToyGrammar:
    """Implements Grammar. Every token changes what it allows, so a missed or extra one shows."""

    def __init__(self, source, output=()):
        self._source, self._output = source, list(output)

    def allowed(self):
        return allowed_after(self._source, self._output)

    def forced(self):
        (tokens,) = self.allowed().nonzero()
        return int(tokens[0]) if len(tokens) == 1 else None

    def allows(self, token):
        return bool(self.allowed()[token])

    def advance(self, token):
        self._output.append(token)

    def fork(self):
        return ToyGrammar(self._source, self._output)


def decode_plainly(prompt, count, profile=None, stop=(), grammar=None):
    """The target alone, one token at a time: greedy, or by rule 192 with a seeded profile."""
    profile = profile or Sampling(temperature_milli=0)
    output = []
    while len(output) < count and not (output and output[-1] in stop):
        logits = logits_after([*prompt, *output])
        if grammar:
            logits = np.where(allowed_after(grammar, output), logits, -np.inf)
        p = plain_sampling.distribution(logits, profile)
        output.append(plain_sampling.gumbel_max_token(p, profile.seed or 0, len(output) + 1))
    return output


class ToyModel:
    """Implements Model, and fails on any use that would corrupt a real model's KV memory."""

    def __init__(self, noise=0.0, capacity=4096, num_sequences=16, can_cut_back=True):
        self.vocabulary_size = WIDTH
        self.capacity, self.num_sequences = capacity, num_sequences
        self.capabilities = Capabilities(can_cut_back, can_cut_back, can_cut_back, is_exact=True)
        self.passes, self.busy_s = [], 0.0
        # Once set, a pass fails when the model has computed so many more rows.
        self.rows_until_failure = None
        self.num_failed_passes = 0
        self._table = logit_table(noise)
        self._states = [[] for _ in range(num_sequences)]
        # As in llama.cpp, a shared prefix takes its memory once.
        self._cells, self._new_cells = [[] for _ in range(num_sequences)], itertools.count()

    def row(self, state, token):
        return self._table[state % STATES]

    def forward(self, chunks):
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= MAX_PASS_ROWS
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        self.passes.append(list(chunks))
        self.busy_s += 0.001
        results = []
        for chunk in chunks:
            states = self._states[chunk.sequence]
            assert chunk.start == len(states)
            rows = []
            for token in self._read(chunk):
                assert 0 <= token < self.vocabulary_size
                self._fail_if_due()
                states.append(state_of([token], states[-1] if states else 1))
                rows.append(self.row(states[-1], token))
            self._allocate(chunk.sequence)
            wanted = rows[len(rows) - chunk.num_logits :]
            results.append(np.array(wanted, np.float32).reshape(-1, self.vocabulary_size))
        return results

    def _read(self, chunk):
        if chunk.image is None:
            return chunk.tokens
        first = chunk.start - chunk.image.span.start
        return chunk.image.rows[first : first + len(chunk.tokens), 0].astype(int).tolist()

    def _fail_if_due(self):
        if self.rows_until_failure == 0:
            self.rows_until_failure = None
            self.num_failed_passes += 1
            raise ModelFailed("out of memory")
        if self.rows_until_failure:
            self.rows_until_failure -= 1

    def _allocate(self, sequence):
        cells = self._cells[sequence]
        cells += itertools.islice(self._new_cells, len(self._states[sequence]) - len(cells))
        if sum(map(len, self._cells)) > self.capacity:
            assert len(set().union(*self._cells)) <= self.capacity

    def truncate(self, sequence, length):
        length = length if self.capabilities.can_cut_back else 0
        del self._states[sequence][length:], self._cells[sequence][length:]
        return length

    def share_prefix(self, source, empty, length):
        assert not self._states[empty] and length <= len(self._states[source])
        self._states[empty] = self._states[source][: length if self.capabilities.can_share else 0]
        self._cells[empty] = self._cells[source][: len(self._states[empty])]
        return len(self._states[empty])

    def can_cut_at(self, sequence, length):
        return True

    def images_in(self, sequence):
        return ()

    def wipe(self):
        assert not any(self._states)

    def save(self, sequence, start, end):
        return np.array([start, *self._states[sequence][start:end]]).tobytes()

    def load(self, sequence, data):
        start, *states = np.frombuffer(data, int).tolist()
        assert start == len(self._states[sequence])
        self._states[sequence] += states
        self._allocate(sequence)
        return True

    @property
    def num_rows_computed(self):
        return sum(len(chunk.tokens) for chunks in self.passes for chunk in chunks)


class TextModel(ToyModel):
    """Its logits are a function of the tokens that it has been given."""

    def __init__(self, size, logits_after, capacity=4096):
        super().__init__(capacity=capacity)
        self.vocabulary_size = size
        self._logits_after = logits_after
        self._tokens = {}

    def forward(self, chunks):
        self.passes.append(list(chunks))
        results = []
        for chunk in chunks:
            tokens = self._tokens.get(chunk.sequence, [])[: chunk.start] + list(chunk.tokens)
            assert len(tokens) == chunk.start + len(chunk.tokens) <= self.capacity
            assert max(tokens) < self.vocabulary_size
            self._tokens[chunk.sequence] = tokens
            ends = range(len(tokens) - chunk.num_logits + 1, len(tokens) + 1)
            rows = [self._logits_after(tokens[:end]) for end in ends]
            results.append(np.array(rows, np.float32).reshape(-1, self.vocabulary_size))
        return results

    def share_prefix(self, source, empty, length):
        self._tokens[empty] = self._tokens[source][:length]
        return length


class ToyHybrid(ToyModel):
    """What RecurrentModel needs of llama.cpp. It fails on a state that is not its attention's."""

    can_copy_parts = True

    def __init__(self, num_snapshots, **options):
        super().__init__(**options)
        self.num_snapshots = num_snapshots
        self._latest = [1] * self.num_sequences
        self._depths = [0] * self.num_sequences

    def _is_in_step(self, sequence):
        return self._latest[sequence] == [1, *self._states[sequence][-1:]][-1]

    def forward(self, chunks, width=0):
        if len(chunks) > 1:
            self._depths = [0] * self.num_sequences
        padded = []
        for chunk in chunks:
            assert self._is_in_step(chunk.sequence)
            extra = max(0, width - len(chunk.tokens))
            tokens = [*chunk.tokens, *[0] * extra]
            padded.append(Chunk(chunk.sequence, chunk.start, tokens, chunk.num_logits + extra))
        results = super().forward(padded)
        for chunk in padded:
            depth = len(chunk.tokens) - 1
            self._latest[chunk.sequence] = self._states[chunk.sequence][-1]
            self._depths[chunk.sequence] = depth if depth <= self.num_snapshots else 0
        return [rows[: chunk.num_logits] for rows, chunk in zip(results, chunks, strict=True)]

    def _allocate(self, sequence):
        padding = self.num_sequences * self.num_snapshots
        self.capacity += padding
        super()._allocate(sequence)
        self.capacity -= padding

    def truncate(self, sequence, length):
        assert length == 0
        self._latest[sequence] = 1
        return super().truncate(sequence, 0)

    def remove_from(self, sequence, position):
        depth = len(self._states[sequence]) - position
        if depth and self._is_in_step(sequence):
            assert depth <= self._depths[sequence]
            self._latest[sequence] = self._states[sequence][position - 1]
        self._depths[sequence] = 0
        super().truncate(sequence, position)
        return True

    def copy_attention(self, source, empty, start, end):
        super().share_prefix(source, empty, end)

    def get_state(self, sequence):
        return self._latest[sequence].to_bytes(300)

    def set_state(self, sequence, state):
        self._latest[sequence] = int.from_bytes(state)
        return True

    def end_tokens(self):
        return frozenset({STOP})
