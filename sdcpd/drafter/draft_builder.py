"""Makes one session's drafts."""

import contextlib
import random
from collections.abc import Sequence

from sdcpd.clock import now
from sdcpd.drafter.cohort import Cohort
from sdcpd.drafter.controller import Controller, DraftToken, Source, Step
from sdcpd.drafter.draft import Draft
from sdcpd.drafter.draft_model import DraftModel
from sdcpd.drafter.lookup import FORCED, Lookup, Match, as_passage
from sdcpd.drafter.reader import SMALL_BACKLOG, Reader
from sdcpd.drafter.sampler import Guess, Sampler
from sdcpd.engine.model import ModelFailed
from sdcpd.engine.scheduler import NoRoom
from sdcpd.protocol.logit_processor import GrammarFailed, LogitProcessor
from sdcpd.protocol.messages import Assignment, Rule, Sampling
from sdcpd.transport.exchange import MAX_BODY_BYTES

# A step may only lengthen the last token, so a draft's length alone does not limit its steps.
MAX_STEPS_PER_TOKEN = 3


class DraftBuilder:
    """Holds a session's committed text, and builds each draft on it one token at a time.

    The Controller says where each token is to come from; this class fetches it, from lookup, from
    a grammar that leaves no choice, or from the model. A draft never changes the text: only
    `learn_and_extend` does, with what the verifier has committed.

    `width` is the target's vocabulary size, `passages` is the text outside the session that lookup
    may use, and `model` is None for a drafter that only looks up.
    """

    def __init__(
        self,
        *,
        assignment: Assignment,
        prompt: Sequence[int],
        committed: Sequence[int],
        passages: str,
        width: int,
        model: DraftModel | None,
        processor: LogitProcessor | None,
        controller: Controller,
        cohort: Cohort,
        randomness: random.Random,
    ) -> None:
        profile = assignment.sampling or assignment.contract.sampling or Sampling()
        self.sampler = Sampler(assignment.contract.rule, profile, randomness)
        self._contract = assignment.contract
        self._prompt = prompt
        self.width = width
        self._reader = Reader(model, controller, [*prompt, *committed]) if model else None
        self._processor = processor
        self._controller = controller
        self._cohort = cohort
        self._lookup = Lookup(prompt, passages)
        self._output: list[int] = []
        self._extend(committed)
        # The last draft, of which only the start may have been proposed.
        self._drafted: list[DraftToken] = []
        self._num_proposed = 0

    @property
    def committed(self) -> int:
        return len(self._output)

    def close(self) -> str:
        """Frees what the session holds, and returns its output as a passage for later ones."""
        if self._reader:
            self._reader.model.close()
        self._cohort.forget(self)
        self._controller.stats.output_length.add(self.committed)
        return as_passage(self._prompt, self._output)

    async def restore(self) -> None:
        if self._reader:
            await self._reader.model.restore()

    def newly_saved_kv(self) -> str | None:
        return self._reader.model.newly_saved_kv() if self._reader else None

    def learn_and_extend(self, tokens: Sequence[int]) -> None:
        for index, token in enumerate(tokens):
            self._controller.learn_lookup(self._lookup.after(tuple(tokens[:index])), token)
        self._extend(tokens)
        if self._reader:
            self._reader.extend(tokens)
        # The verifier's own token judges the first that was withheld, if it got that far.
        proposed = self._num_proposed
        if proposed < min(len(self._drafted), len(tokens)):
            withheld = self._drafted[proposed]
            self._controller.learn_token(withheld, withheld.token == tokens[proposed])
        self._drafted = []

    def _extend(self, tokens: Sequence[int]) -> None:
        self._output += tokens
        self._lookup.extend(tokens)
        if self._processor:
            for token in tokens:
                self._processor.advance(token)

    async def draft(self, m_cap: int, may_be_empty: bool) -> Draft:
        room = self._contract.max_new - self.committed
        # The verifier adds a token of its own, so the last one of the output needs no draft.
        limit = min(m_cap, self._contract.m_max, room - 1)
        has_rows = self._contract.rule == Rule.SAMPLED
        if has_rows:  # they must fit in one body
            limit = min(limit, MAX_BODY_BYTES // (4 * self.width))
        draft = Draft(self.committed, self._processor, has_rows)
        reader = self._reader
        if reader:
            await self._cohort.arrive(self)
        is_caught_up = reader and await reader.catch_up(self.committed, room, limit)
        if reader:
            self._lookup.skipped = reader.skipped
        draft = await self._grow(draft, limit, reader.model if reader and is_caught_up else None)
        if reader:
            reader.model.pause()
            self._cohort.leave(self)
        self._drafted = draft.steps
        # To withhold a token for what it is would bias rule 2, if it was drawn.
        length = self._controller.length_worth_verifying(draft.steps)
        if length < len(draft.steps) and not any(s.drawn_from for s in draft.steps[length:]):
            draft = draft.cut_to(length)
        self._num_proposed = len(draft.steps)
        if not draft.steps and not may_be_empty:
            self._add_looked_up(draft, self._lookup.after() or Match(token=0, strength=0))
        return draft

    async def _grow(self, draft: Draft, limit: int, model: DraftModel | None) -> Draft:
        steps_left = MAX_STEPS_PER_TOKEN * limit
        while not (draft.steps and draft.steps[-1].token in self._contract.stop):
            match = self._free_guess(draft)
            step = _next_step(model, draft) if model else None
            source = self._controller.next_source(draft.steps, limit, match, step)
            if source is Source.LOOKUP and match:
                self._add_looked_up(draft, match)
            elif source is Source.MODEL and model and step:
                guess = await self._take_step(model, step, draft, limit)
                if guess:
                    draft = self._with_guess(draft, guess, match, limit)
                steps_left -= 1
                if guess is None or steps_left == 0:
                    model = None
            else:
                break
        return draft

    def _free_guess(self, draft: Draft) -> Match | None:
        """Returns the token that a grammar forces, or else one from lookup that it allows."""
        grammar = draft.processor.grammar if draft.processor else None
        if grammar and (forced := grammar.forced()) is not None:
            return Match(forced, FORCED)
        match = self._lookup.after(draft.tokens)
        return match if match and draft.allows(match.token) else None

    def _add_looked_up(self, draft: Draft, match: Match) -> None:
        draft.add(DraftToken(match.token, Source.LOOKUP, self._controller.chances.of_match(match)))

    async def _take_step(
        self, model: DraftModel, step: Step, draft: Draft, limit: int
    ) -> Guess | None:
        with contextlib.suppress(NoRoom, ModelFailed, GrammarFailed):
            if step is Step.TAKEN:
                return await model.guess(draft, self.sampler, ())
            started = now()
            backlog = model.backlog()
            is_up_to_date = backlog <= SMALL_BACKLOG
            if not is_up_to_date:
                self._controller.note_reading(backlog)
            expected = self._expected_after(draft, limit) if step is Step.READS_AHEAD else ()
            guess = await model.guess(draft, self.sampler, expected)
            # Reading is paid for apart, and giving up may take no time, so neither times a step.
            is_plain = guess and is_up_to_date and not expected
            self._controller.note_step(now() - started if is_plain else None, len(expected))
            return guess
        return None

    def _expected_after(self, draft: Draft, limit: int) -> tuple[int, ...]:
        """Returns as much of what lookup expects next as the model had better read ahead."""
        tokens, survival = draft.tokens, 1.0
        while len(tokens) + 1 < limit and (match := self._lookup.after(tokens)):
            survival *= self._controller.chances.of_match(match).value
            if not self._controller.is_worth_reading_ahead(survival):
                break
            tokens += (match.token,)
        return tokens[len(draft.tokens) :]

    def _with_guess(self, draft: Draft, guess: Guess, match: Match | None, limit: int) -> Draft:
        chances = self._controller.chances
        first, *rest = guess.tokens
        if guess.replaces_last:
            draft = draft.cut_to(len(draft.steps) - 1)
            match = self._free_guess(draft)
        chance = chances.of_model(guess.confidence, match is not None and match.token == first)
        draft.add(DraftToken(first, Source.MODEL, chance, guess.drawn_from, match))
        for token in rest[: limit - len(draft.steps)]:
            if not draft.allows(token):
                break
            draft.add(DraftToken(token, Source.MODEL, chances.of_rest))
        return draft


def _next_step(model: DraftModel, draft: Draft) -> Step:
    """Says what kind of step the model would have to take for the draft's next token."""
    if not model.can_read_ahead:
        return Step.PLAIN
    return Step.TAKEN if model.has_read(draft) else Step.READS_AHEAD
