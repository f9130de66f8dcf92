"""Makes one session's drafts."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sdcpd.drafter.controller import Controller, Drafted, Source
from sdcpd.drafter.lookup import Match, as_text, look_up
from sdcpd.engine.model import ModelFailed
from sdcpd.engine.scheduler import NoRoom, Scheduler
from sdcpd.protocol import acceptance, sampling
from sdcpd.protocol.messages import Contract, Rule, Sampling
from sdcpd.protocol.sampling import Logits


@dataclass
class Draft:
    steps: list[Drafted] = field(default_factory=list)
    rows: list[bytes] = field(default_factory=list)  # under rule 2 only

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(step.token for step in self.steps)


class Drafting:
    """`scheduler` is None when there is only lookup. `width` is the target's vocabulary."""

    def __init__(
        self,
        contract: Contract,
        prompt: Sequence[int],
        scope: bytes,
        width: int,
        scheduler: Scheduler | None,
        controller: Controller,
        randomness: random.Random,
    ) -> None:
        self.profile = contract.sampling or Sampling()
        self._contract, self._width = contract, width
        self._controller, self._random = controller, randomness
        self._model = (scheduler, scheduler.admit(scope)) if scheduler else None
        self._prompt_length = len(prompt)
        self._text = ""
        self._fed: list[int] = []
        self.extend(prompt)

    @property
    def committed(self) -> int:
        return len(self._text) - self._prompt_length

    def close(self) -> None:
        if self._model:
            scheduler, tenant = self._model
            scheduler.release(tenant)

    def extend(self, tokens: Sequence[int]) -> None:
        self._text += as_text(tokens)
        self._fed += self._readable(tokens)

    def learn_and_extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._controller.learn_lookup(look_up(self._text), token)
            self.extend([token])

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """A target with a wider vocabulary may commit an id that our model lacks."""
        known = self._model[0].model.vocabulary_size if self._model else 0
        return [token if token < known else 0 for token in tokens]

    async def draft(self, m_cap: int, may_be_empty: bool) -> Draft:
        # The verifier adds a token of its own, so the last one of the output needs no draft.
        limit = min(m_cap, self._contract.m_max, self._contract.max_new - self.committed - 1)
        draft = Draft()
        has_model = (
            self._model is not None and len(self._fed) + limit <= self._model[0].model.capacity
        )
        # Whether to go on never depends on a token that is then withheld: that would bias rule 2.
        while not (draft.steps and draft.steps[-1].token in self._contract.stop):
            match = look_up(self._text + as_text(draft.tokens))
            source = self._controller.next_source(draft.steps, limit, match, has_model)
            if source is Source.LOOKUP and match:
                self._add_looked_up(draft, match)
            elif source is Source.MODEL:
                has_model = await self._add_from_model(draft, match)
            else:
                break
        if self._model:
            self._model[0].rest(self._model[1])
        if not draft.steps and not may_be_empty:
            self._add_looked_up(draft, look_up(self._text) or Match(token=0, strength=0))
        return draft

    def _add_looked_up(self, draft: Draft, match: Match) -> None:
        chance = self._controller.experience.lookup_chances[match.strength]
        draft.steps.append(Drafted(match.token, Source.LOOKUP, chance))
        if self._contract.rule == Rule.SAMPLED:
            draft.rows.append(acceptance.publish_row(sampling.one_hot(match.token, self._width))[0])

    async def _add_from_model(self, draft: Draft, match: Match | None) -> bool:
        """Returns False if the model cannot be used just now."""
        if self._model is None:
            return False
        scheduler, tenant = self._model
        clock = asyncio.get_running_loop().time
        started = clock()
        tokens = self._fed + self._readable(draft.tokens)
        is_up_to_date = tenant.slot is not None and len(tokens) - len(tenant.slot.tokens) <= 2
        try:
            logits = await scheduler.evaluate(tenant, tokens, 1)
        except (NoRoom, ModelFailed):
            return False
        token, confidence = self._choose(self._as_wide_as_target(logits[0]), draft)
        experience = self._controller.experience
        agrees = match is not None and match.token == token
        draft.steps.append(
            Drafted(token, Source.MODEL, experience.model_chance(confidence, agrees))
        )
        if is_up_to_date:  # catching up is paid once, so it says nothing of the next step
            experience.learn_step(clock() - started)
        return True

    def _as_wide_as_target(self, logits: Logits) -> Logits:
        if len(logits) >= self._width:
            return logits[: self._width]
        return np.pad(logits, (0, self._width - len(logits)), constant_values=-np.inf)

    def _choose(self, logits: Logits, draft: Draft) -> tuple[int, float]:
        """The next token and its probability. Under rule 2, also adds its row to the draft."""
        rule, profile = self._contract.rule, self.profile
        if rule == Rule.GREEDY or (rule == Rule.KEYED and sampling.is_greedy(profile)):
            token = int(logits.argmax())
            return token, float(1 / np.exp(logits - logits[token]).sum())
        q = sampling.distribution(logits, profile)
        if rule == Rule.KEYED:
            # The verifier's own noise, which makes the same token likely.
            token = sampling.keyed_token(
                q, profile.seed or 0, self.committed + len(draft.steps) + 1
            )
        else:
            row, q = acceptance.publish_row(q)
            draft.rows.append(row)
            token = sampling.draw(q, self._random.random())
        return token, float(q[token])
