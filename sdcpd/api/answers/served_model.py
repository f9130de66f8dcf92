"""A loaded model as the front end sees it: requests go in, and answers come out."""

import asyncio
import contextlib
import copy
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, starmap
from typing import Self

from msgspec import structs

from sdcpd.api.answers.answer import Answer, Observer, new_answer_id
from sdcpd.api.answers.preparer_client import PreparerClient
from sdcpd.api.answers.sight import RequestImages, Sight
from sdcpd.api_errors import ApiError, context_overflow
from sdcpd.prompting.defaults import ModelDefaults
from sdcpd.prompting.formats.parser import OutputParser
from sdcpd.prompting.images import images_in, without_images
from sdcpd.prompting.marks import StopFilter
from sdcpd.prompting.prepared_request import PreparedRequest
from sdcpd.prompting.request import Chat, GenerationRequest, sampling_of_choice
from sdcpd.prompting.truncation import Cuts
from sdcpd.protocol.messages import Sampling
from sdcpd.protocol.problems import Problem
from sdcpd.protocol.records import LogHeader
from sdcpd.router.contracts import Job
from sdcpd.router.generation import Generation
from sdcpd.router.service import Overloaded, Router


@dataclass(frozen=True)
class _Prompt:
    """A prepared request, whose new images have been encoded."""

    prepared: PreparedRequest
    images: RequestImages | None = None
    encoding_s: float = 0


@dataclass(frozen=True)
class Lasting:
    """Makes an answer one that a later daemon can go on with."""

    answer_id: str
    # The session that an earlier daemon began for it, if one did.
    session: LogHeader | None

    def seeded(self, sampling: Sampling) -> Sampling:
        """Gives a seed, with which even tokens that a loss of power takes can be made again."""
        seed = int(self.answer_id[:16], 16) if sampling.seed is None else sampling.seed
        return structs.replace(sampling, seed=seed)


class ServedModel:
    """Starts a model's answers, and keeps the running ones, each for the scope that asked."""

    def __init__(
        self,
        name: str,
        router: Router,
        preparer: PreparerClient,
        observer: Observer,
        sight: Sight | None = None,
        why_blind: str | None = None,
    ) -> None:
        """`why_blind` says why there is no `sight`, if the model might have had one."""
        self._sight = sight
        self._why_blind = why_blind
        self.name = name
        self.preparer = preparer
        self._router = router
        self._observer = observer
        # By the first answer's id: the scope, and the choices for each prompt.
        self._running: dict[str, tuple[bytes, list[list[Answer]]]] = {}

    def named(self, name: str, defaults: ModelDefaults) -> Self:
        """Returns this model as one of its names sees it. All share the running answers."""
        view = copy.copy(self)
        view.name, view.preparer = name, self.preparer.under(defaults)
        return view

    @contextlib.asynccontextmanager
    async def answers(
        self,
        requests: Sequence[GenerationRequest],
        scope: bytes,
        asker: str,
        lasting: Lasting | None = None,
    ) -> AsyncIterator[list[Answer]]:
        """Runs the answers for the length of a block. A bad request raises ApiError first.

        `asker` names the route and the client, for each answer's line in the log. `lasting` is for
        a single request.
        """
        # Neighbours that differ in their sampling alone are prepared only once.
        alike = groupby(requests, lambda request: replace(request, sampling=Sampling()))
        groups = [list(starmap(self._completed, enumerate(choices))) for _, choices in alike]
        prompts = [await self._prompt_of(choices[0], scope) for choices in groups]
        with contextlib.ExitStack() as stack:
            first_by_prompt: dict[tuple[int, ...], Generation] = {}
            started: list[list[Answer]] = []
            for choices, prompt in zip(groups, prompts, strict=True):
                started.append([])
                for choice in choices:
                    # A later choice for a prompt waits until it can share the first one's KV.
                    first = first_by_prompt.get(prompt.prepared.prompt)
                    answer = self._start(choice, prompt, scope, first, lasting, stack)
                    stack.callback(answer.write_to_log, self.name, asker)
                    first_by_prompt.setdefault(prompt.prepared.prompt, answer.generation)
                    started[-1].append(answer)
            answers = [answer for choices in started for answer in choices]
            self._running[answers[0].id] = scope, started
            stack.callback(self._running.pop, answers[0].id)
            yield answers

    def _completed(self, index: int, choice: GenerationRequest) -> GenerationRequest:
        """Applies the model's defaults. Its seed, like a client's, differs for each choice."""
        completed = self.preparer.with_defaults(choice)
        if choice.sampling.seed is not None:
            return completed
        return replace(completed, sampling=sampling_of_choice(completed.sampling, index))

    async def _prompt_of(self, request: GenerationRequest, scope: bytes) -> _Prompt:
        if not (self._sight and images_in(request)):
            return _Prompt(await self.preparer.prepare(without_images(request, self._why_blind)))
        started = time.perf_counter()
        chat, context = request.prompt, self.preparer.context
        if isinstance(chat, Chat) and chat.truncates:
            # For thousands of messages this takes some tens of milliseconds.
            cuts = await asyncio.to_thread(Cuts, chat, context)
            images = await self._sight.look_at(request, scope, cuts)
            shortest = replace(request, prompt=cuts.applied(cuts.places[-1]))
            fewest = await self._sight.look_at(shortest, scope)
        else:
            fewest = images = await self._sight.look_at(request, scope)
        if fewest.num_tokens >= context:
            raise context_overflow(context, await fewest.count_tokens(self.preparer), "messages")
        # A prompt that is refused, as for its length, costs no encoding.
        prepared = await self.preparer.prepare(images.laid_out())
        await images.encode_for(prepared.prompt)
        return _Prompt(prepared, images, time.perf_counter() - started)

    async def count_tokens(self, request: GenerationRequest, scope: bytes) -> int:
        """Counts a prompt's tokens with those of its images, of which it encodes none."""
        if self._sight is None:
            return await self.preparer.count_tokens(without_images(request, self._why_blind))
        images = await self._sight.look_at(request, scope)
        return await images.count_tokens(self.preparer)

    def _start(
        self,
        request: GenerationRequest,
        prompt: _Prompt,
        scope: bytes,
        after: Generation | None,
        lasting: Lasting | None,
        stack: contextlib.ExitStack,
    ) -> Answer:
        prepared, vocabulary = prompt.prepared, self.preparer.vocabulary
        room = self.preparer.context - len(prepared.prompt)
        job = Job(
            prepared.prompt,
            max_new=min(request.max_tokens or room, room),
            stop=(*vocabulary.end_tokens, *request.stop_tokens),
            sampling=lasting.seeded(request.sampling) if lasting else request.sampling,
            scope=scope if request.uses_cache else None,
            speculative=request.speculative,
            fixed_draft=request.fixed_draft,
            prediction=prepared.prediction,
            logit_options=prepared.logit_options,
            images=prompt.images,
        )
        try:
            resumed = lasting.session if lasting else None
            generation = stack.enter_context(self._router.start(job, after, resumed))
        except Overloaded as error:
            raise ApiError(str(error), status=429) from None
        stops = StopFilter(request.stop_strings, prepared.output.stop_markers)
        parser = OutputParser(prepared.output)
        return Answer(
            generation.job,
            generation,
            vocabulary,
            parser,
            stops,
            self._observer,
            prompt.encoding_s,
            prepared.dropped,
            lasting.answer_id if lasting else new_answer_id(),
        )

    def is_answering(self, answer_id: str) -> bool:
        return answer_id in self._running

    async def change_sampling(self, answer_id: str, scope: bytes, changes: Sampling) -> Sampling:
        """Changes a running request's sampling, and derives each choice's seed as at a start."""
        owner, groups = self._running.get(answer_id, (None, []))
        unfinished = [
            (index, answer)
            for choices in groups
            for index, answer in enumerate(choices)
            if not answer.finish_reason
        ]
        if not unfinished or owner != scope:
            raise ApiError("No running request has this id.", status=404)
        profiles = []
        try:
            for index, answer in unfinished:
                own = sampling_of_choice(changes, index)
                profiles.append(await answer.generation.change_sampling(own))
        except Problem as problem:
            status = 503 if problem.code.is_temporary else 409
            raise ApiError(f"The sampling was not changed: {problem}.", status=status) from None
        return profiles[0]
