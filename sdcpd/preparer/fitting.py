"""Fits a prompt into the model's context, by dropping what its request allows or by refusing it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from sdcpd.api_errors import ApiError, context_overflow
from sdcpd.engine.text.linear_tokenizer import LinearTokenizer, TooManyTokens
from sdcpd.preparer.prompts import PromptEncoder
from sdcpd.processes.forking.limits import extra_time
from sdcpd.prompting.formats.parser import OutputSpec
from sdcpd.prompting.images import images_in
from sdcpd.prompting.request import Chat, ChatMessage, Dropped, GenerationRequest
from sdcpd.prompting.truncation import Cuts, with_shorter_results
from sdcpd.protocol.images import FIRST_IMAGE_ID

# A prompt that is too long by up to this many tokens is refused with its exact length.
EXACT_EXCESS = 16 << 10
# An answer without a limit of its own is left a quarter of the context, but no more than this.
MAX_RESERVED_TOKENS = 16 << 10
# A long chat is rendered once for each cut that is tried, so this much of each is not counted.
TRIAL_S = 1.0
# The lengths that are tried for tools' results, in characters. Each is a twentieth above the last.
RESULT_LENGTHS = (0, *(round(32 * 1.05**power) for power in range(255)))

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Fitted:
    prompt: Tokens
    output: OutputSpec
    dropped: Dropped


@dataclass(frozen=True)
class PromptFitter:
    """Makes prompts for one model that leave room for at least a token."""

    encoder: PromptEncoder
    tokenizer: LinearTokenizer
    context: int

    def fit(self, request: GenerationRequest) -> Fitted:
        """Tokenises the prompt, shortened if it is too long and may be. Raises ApiError."""
        fitted: Fitted | int
        if isinstance(request.prompt, Chat) and request.prompt.truncates:
            fitted = self._without_oldest_turns(request, request.prompt)
        elif request.truncates_tokens:
            fitted = self._without_middle(request)
        else:
            fitted = self._encoded(request)
        param = "messages" if isinstance(request.prompt, Chat) else "prompt"
        if isinstance(fitted, int):
            overflow = context_overflow(self.context, fitted, param)
            message = f"{overflow} The count is an estimate from the start of the prompt."
            raise ApiError(message, param, code=overflow.code)
        if request.earlier_tokens:
            fitted = self._after_earlier_tokens(request, fitted)
        if len(fitted.prompt) >= self.context:
            raise context_overflow(self.context, len(fitted.prompt), param)
        return fitted

    def _encoded(self, request: GenerationRequest) -> Fitted | int:
        """Returns the whole prompt, or only about how long it is if that is far too long."""
        try:
            with self.tokenizer.limited_to(self.context + EXACT_EXCESS):
                prompt, output = self.encoder.encode(request)
        except TooManyTokens as excess:
            return excess.estimate + sum(len(image.tokens) for image in images_in(request))
        dropped = request.prompt.dropped if isinstance(request.prompt, Chat) else Dropped()
        return Fitted(prompt, output, dropped)

    def _rooms(self, request: GenerationRequest, num_fixed: int = 0) -> tuple[int, int]:
        """Returns the tokens that a prompt may have: as a rule, and to save a large message.

        The answer gets at most half of what is left by the tokens that cannot be dropped.
        """
        reserved = min(self.context // 4, MAX_RESERVED_TOKENS)
        if request.max_tokens is not None and request.max_tokens < self.context:
            reserved = request.max_tokens
        reserved = min(reserved, (self.context - num_fixed) // 2)
        return self.context - max(1, reserved), self.context - max(1, reserved // 2)

    def _tried(self, request: GenerationRequest, chat: Chat) -> Fitted | int:
        with extra_time(TRIAL_S):
            return self._encoded(replace(request, prompt=chat))

    def _without_oldest_turns(self, request: GenerationRequest, chat: Chat) -> Fitted | int:
        cuts = Cuts(chat, self.context)
        encoded = cache(lambda cut: self._tried(request, cuts.applied(cut)))

        def measure(cut: int) -> int:
            return _length(encoded(cut))

        room, most_room = self._rooms(request)
        if cut := cuts.choose(measure, room, most_room):
            # A long system prompt or many tools could leave the earlier turns no room at all.
            lasting = replace(chat, messages=(*cuts.lasting(), ChatMessage("user", "?")))
            room, most_room = self._rooms(request, _length(self._tried(request, lasting)))
            cut = cuts.choose(measure, room, most_room)
        fitted, kept = encoded(cut), cuts.applied(cut)
        if measure(cut) > most_room and any(each.role == "tool" for each in kept.messages):
            fitted = self._with_shorter_results(request, kept)
        if _length(fitted) >= self.context and any(each.is_example for each in kept.messages):
            as_turns = tuple(replace(each, is_example=False) for each in chat.messages)
            return self._without_oldest_turns(request, replace(chat, messages=as_turns))
        return fitted

    def _with_shorter_results(self, request: GenerationRequest, chat: Chat) -> Fitted | int:
        """Shortens the tools' results, since an agent can neither take them back nor get past."""
        encoded = cache(lambda shorter: self._tried(request, replace(chat, messages=shorter)))

        def at(length: int) -> Fitted | int:
            return encoded(with_shorter_results(chat.messages, length))

        _, room = self._rooms(request, _length(at(0)))
        num_fitting = bisect_right(RESULT_LENGTHS, room, key=lambda length: _length(at(length)))
        fitted = at(RESULT_LENGTHS[max(0, num_fitting - 1)])
        if isinstance(fitted, int):
            return fitted
        whole, _ = self.encoder.encode(replace(request, prompt=chat))
        lost = Dropped(tokens=max(0, len(whole) - len(fitted.prompt)))
        return replace(fitted, dropped=fitted.dropped + lost)

    def _without_middle(self, request: GenerationRequest) -> Fitted:
        """Shortens a prompt that is too long. A template's markers and any images stay."""
        prompt, output = self.encoder.encode(request)
        if len(prompt) < self.context:
            return Fitted(prompt, output, Dropped())
        tokens = np.array(prompt)
        is_fixed = tokens >= FIRST_IMAGE_ID
        # A raw prompt may hold a whole chat, which is better cut once than in each message.
        if not isinstance(request.prompt, str):
            is_fixed |= np.isin(tokens, self.tokenizer.control_tokens)
        kept = _shortened(prompt, np.flatnonzero(is_fixed).tolist(), self._rooms(request)[0])
        return Fitted(kept, output, Dropped(tokens=len(prompt) - len(kept)))

    def _after_earlier_tokens(self, request: GenerationRequest, fitted: Fitted) -> Fitted:
        earlier = tuple(self.encoder.checked(request.earlier_tokens, "context"))
        bos = (self.tokenizer.bos,)
        start = bos if fitted.prompt[:1] == bos else ()
        earlier = earlier[len(start) :] if earlier[:1] == start else earlier
        new = fitted.prompt[len(start) :]
        cut = 0
        if request.truncates_tokens:
            room, most_room = (each - len(fitted.prompt) for each in self._rooms(request))
            cut = _cut_in(earlier, new, room, most_room)
        dropped = fitted.dropped + Dropped(tokens=cut)
        return Fitted((*start, *earlier[cut:], *new), fitted.output, dropped)


def _length(fitted: Fitted | int) -> int:
    return fitted if isinstance(fitted, int) else len(fitted.prompt)


def _shortened(prompt: Tokens, fixed: Sequence[int], room: int) -> Tokens:
    """Takes the middle out of the longest runs between the `fixed` places, until the rest fits."""
    runs = list(zip([0, *(place + 1 for place in fixed)], [*fixed, len(prompt)], strict=True))
    lengths = np.array([end - start for start, end in runs])
    longest = bisect_right(
        range(room), room - len(fixed), key=lambda most: int(np.minimum(lengths, most).sum())
    )
    if (half := (longest - 1) // 2) < 1:
        return prompt
    kept: list[int] = []
    position = 0
    for start, end in runs:
        if end - start >= longest:
            kept += prompt[position : start + half]
            position = end - half
    return (*kept, *prompt[position:])


def _cut_in(earlier: Tokens, new: Tokens, room: int, most_room: int) -> int:
    """Returns how many of the earlier tokens to drop.

    The client sends back what is kept, so freeing half the room lets many turns use the cache.
    """
    if len(earlier) <= room:
        return 0
    least = len(earlier) - max(0, room) // 2
    # Each earlier request began as the new one does, with the template's opening of a turn.
    openings = (n for n in range(least, len(earlier)) if earlier[n : n + 2] == new[:2])
    return next(openings, 0 if len(earlier) <= most_room else least)
