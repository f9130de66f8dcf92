"""Serves a model that embeds or reranks from a worker process, and keeps that process running."""

import asyncio
import logging
import signal
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from sdcpd.api.answers.embeddings import MAX_INPUTS, Embeddings, Input, Scores
from sdcpd.api_errors import ApiError
from sdcpd.clock import now
from sdcpd.errors import UserError
from sdcpd.models.held_file import FileChanged
from sdcpd.models.identity import ModelFile, ModelKind
from sdcpd.planning.worker_plan import CANNOT_START
from sdcpd.processes.encoder_wire import (
    SLICE_TOKENS,
    TOKENISING_LIMIT_S,
    Compute,
    EncoderWorkerPlan,
    GivenTokens,
    Tokenise,
    TokenisedInput,
    max_read_characters,
)
from sdcpd.serve.encoders.call_queue import CallQueue
from sdcpd.serve.encoders.child import EncoderChild, encoder_child
from sdcpd.serve.hosting.worker_supervisor import (
    FILE_CHECK_S,
    FIRST_BACK_OFF_S,
    LONGEST_BACK_OFF_S,
    MAX_REFUSED_STARTS,
    STEADY_S,
)
from sdcpd.tasks import first_of, uninterrupted

MAX_REQUESTS = 512
# An input is computed in one pass, whose memory and time grow faster than its length.
MAX_DEFAULT_CONTEXT = 4096
# This much is tokenised in one turn, unless a single text is longer.
SLICE_CHARACTERS = 32_000
CHARACTERS_PER_TOKEN = 4
# Python, llama.cpp and a tokenizer, without the vocabulary.
PROCESS_BYTES = 100 << 20
BYTES_PER_VOCABULARY_ENTRY = 1000

log = logging.getLogger(__name__)


def default_context(file: ModelFile) -> int:
    return min(file.usual_context or file.trained_context, MAX_DEFAULT_CONTEXT)


def needed_bytes(file: ModelFile, context: int) -> int:
    """An estimate, on the safe side, of the worker's memory after an input of `context` tokens."""
    # llama.cpp may repack the weights, and a reranker's worker copies its table of tokens.
    weights = 2 * file.file_bytes
    activations = 4 * (8 * file.hidden_size + 3 * file.feed_forward_size)
    # The mask that says which tokens see which, of which a sliding window needs a second.
    masks = 2 * 6 * context
    vocabulary = BYTES_PER_VOCABULARY_ENTRY * file.vocabulary_size
    per_token = file.kv_bytes_per_token + activations + masks
    return PROCESS_BYTES + vocabulary + weights + context * per_token


class EncoderProcess:
    """Implements Encoder. Every process that it starts loads the same model as the first.

    A request is first tokenised and checked as a whole, so that a bad input wastes no pass. Both
    that and the computing go to the worker in slices, in turn with those of other requests.
    """

    def __init__(
        self,
        name: str,
        current_file: Callable[[], Awaitable[ModelFile]],
        threads: int,
        gpu_layers: int,
        context: int,
        log_level: str,
        core_share: int | None = None,
        kernels: str = "auto",
    ) -> None:
        """`current_file` says where the model lies now, or raises FileChanged."""
        self.name = name
        self.num_restarts = 0
        self.is_ready = False
        # These two are corrected by the model's file as `run` begins.
        self.kind: ModelKind = "embedding"
        self.context = context
        # Why waiting for a worker is in vain, for as long as that is so.
        self.problem: str | None = None
        self._current_file = current_file
        self._threads = threads
        self._kernels = kernels
        self._gpu_layers = gpu_layers
        self._log_level = log_level
        self._core_share = core_share
        self._queue = CallQueue()
        self._num_requests = 0
        self._num_failed_starts = 0
        self._child: EncoderChild | None = None
        self._has_started = False
        self._has_read_file = asyncio.Event()
        self._is_stopping = asyncio.Event()

    @property
    def pid(self) -> int | None:
        return self._child.process.pid if self._child else None

    async def embed(
        self, inputs: Sequence[Input], truncates: bool, max_tokens: int | None = None
    ) -> Embeddings:
        return Embeddings(*await self._encode(None, inputs, truncates, max_tokens))

    async def rerank(
        self, query: str, documents: Sequence[str], truncates: bool, max_tokens: int | None = None
    ) -> Scores:
        outputs, num_tokens = await self._encode(query, documents, truncates, max_tokens)
        return Scores(outputs.ravel(), num_tokens)

    async def _encode(
        self, query: str | None, inputs: Sequence[Input], truncates: bool, max_tokens: int | None
    ) -> tuple[NDArray[np.float32], int]:
        if len(inputs) > MAX_INPUTS:
            raise ApiError(f"A request may hold at most {MAX_INPUTS} inputs.")
        if self._num_requests >= MAX_REQUESTS:
            raise ApiError(f"{MAX_REQUESTS} requests are waiting for {self.name}.", status=429)
        self._num_requests += 1
        try:
            await self._has_read_file.wait()
            self._check_can_serve(ranks=query is not None)
            limit = min(self.context, max_tokens or self.context)
            prepared, outputs = await self._prepare(query, inputs, truncates, limit)
            if not outputs:
                for part, size in _slices([each.num_tokens for each in prepared], SLICE_TOKENS):
                    outputs += (await self._call(Compute(prepared[part]), size))[1]
        finally:
            self._num_requests -= 1
        rows = np.frombuffer(outputs, np.float32).reshape(len(inputs), -1 if inputs else 0)
        return rows, sum(each.num_tokens for each in prepared)

    def _check_can_serve(self, ranks: bool) -> None:
        if self.problem:
            raise ApiError(self.problem, status=503)
        if ranks and self.kind != "reranker":
            raise ApiError(f"{self.name} is an embedding model, not a reranker.", "model")
        if not ranks and self.kind == "reranker":
            raise ApiError(f"{self.name} is a reranker, not an embedding model.", "model")

    async def _prepare(
        self, query: str | None, inputs: Sequence[Input], truncates: bool, limit: int
    ) -> tuple[list[TokenisedInput], bytearray]:
        """Also returns the outputs, if the request was small enough to be computed at once."""
        # One character more than is read tells the worker that the text goes on.
        end = max_read_characters(self.context) + 1
        query = query and query[:end]
        sent = [
            each[:end] if isinstance(each, str) else GivenTokens(array("i", each).tobytes())
            for each in inputs
        ]
        # An empty text still costs its special tokens.
        added = len(query or "") + 2 * CHARACTERS_PER_TOKEN
        sizes = [added + len(each if isinstance(each, str) else each.tokens) for each in sent]
        prepared, outputs = [], bytearray()
        for part, size in _slices(sizes, SLICE_CHARACTERS):
            is_whole = part == slice(0, len(sent))
            call = Tokenise(sent[part], query, part.start, limit, truncates, is_whole)
            checked, computed = await self._call(call, size // CHARACTERS_PER_TOKEN)
            prepared += checked
            outputs += computed
        return prepared, outputs

    async def _call(
        self, call: Tokenise | Compute, num_tokens: int
    ) -> tuple[list[TokenisedInput], bytes]:
        if self.problem:
            raise ApiError(self.problem, status=503)
        reply = await self._queue.call(call, num_tokens)
        return reply.inputs, reply.outputs

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Raises UserError if the first start fails. Calls `on_ready` once, when it has not."""
        try:
            await first_of(self._keep_running(on_ready), self._wait_for_stop())
        finally:
            self._report(f"{self.name} is not running.")
            self._has_read_file.set()

    async def stop(self) -> None:
        """Returns once the process has ended. Requests that are still waiting get a 503."""
        self._is_stopping.set()
        if child := self._child:
            child.kill()
            await uninterrupted(child.process.wait())

    async def _wait_for_stop(self) -> None:
        await self._is_stopping.wait()

    def _report(self, problem: str) -> None:
        self.problem = problem
        self._queue.fail_all(problem)

    async def _keep_running(self, on_ready: Callable[[], None]) -> None:
        back_off_s = 0.0
        while True:
            plan = await self._plan()
            started = now()
            reason, was_working = await self._run_once(plan, on_ready)
            if self._is_stopping.is_set():
                return
            if not self._has_started:
                raise UserError(f"The worker for {self.name} could not start: {reason}")
            if self._num_failed_starts >= MAX_REFUSED_STARTS:
                self._report(f"The worker for {self.name} cannot be started again: {reason}")
            # One client's bad input must not make the others wait ever longer.
            if was_working or now() - started > STEADY_S:
                back_off_s = 0
            else:
                back_off_s = min(max(2 * back_off_s, FIRST_BACK_OFF_S), LONGEST_BACK_OFF_S)
            log.warning("Restarting the worker for %s in %g s: %s", self.name, back_off_s, reason)
            self.num_restarts += 1
            await asyncio.sleep(back_off_s)

    async def _plan(self) -> EncoderWorkerPlan:
        """Waits for the model's file if that has changed since the first start."""
        while True:
            try:
                file = await self._current_file()
                break
            except FileChanged as error:
                if not self._has_started:
                    raise
                if self.problem != str(error):
                    log.error("The worker for %s cannot be started again. %s", self.name, error)
                self._report(str(error))
            await asyncio.sleep(FILE_CHECK_S)
        if file.kind == "chat":
            raise UserError(f"{self.name} generates text; choose an embedding model or a reranker.")
        self.kind = file.kind
        # BERT has no position beyond these, and llama.cpp would abort on meeting one.
        self.context = min(self.context, file.trained_context)
        self._has_read_file.set()
        return EncoderWorkerPlan(
            name=self.name,
            file=file,
            threads=self._threads,
            kernels=self._kernels,
            gpu_layers=self._gpu_layers,
            context=self.context,
            log_level=self._log_level,
            core_share=self._core_share,
            tokenising_limit_s=TOKENISING_LIMIT_S,
        )

    async def _run_once(
        self, plan: EncoderWorkerPlan, on_ready: Callable[[], None]
    ) -> tuple[str, bool]:
        """Returns the reason why the process ended, and whether it was at work on a call."""
        self._num_failed_starts += 1  # until it is ready
        try:
            async with encoder_child(plan) as child:
                self._child = child
                reason = await first_of(child.wait_for_end(), self._serve(child, plan, on_ready))
        except OSError as error:
            return f"no process could be created ({error})", False
        finally:
            self._child = None
            self.is_ready = False
        status = child.process.returncode
        if status == CANNOT_START or self._is_stopping.is_set():
            self._queue.put_back()
            return reason, False
        if is_slow_text := status == -signal.SIGPROF:
            reason = f"tokenising took more than {plan.tokenising_limit_s:g} s of processor time"
        return reason, self._queue.worker_died(reason, is_slow_text or child.is_overdue)

    async def _serve(
        self, child: EncoderChild, plan: EncoderWorkerPlan, on_ready: Callable[[], None]
    ) -> NoReturn:
        await child.load(plan)
        self.is_ready = True
        self.problem = None
        self._num_failed_starts = 0
        if not self._has_started:
            self._has_started = True
            on_ready()
        while True:
            await self._queue.wait()
            self._queue.deliver(await child.answer(self._queue.take()))


def _slices(sizes: list[int], limit: int) -> Iterator[tuple[slice, int]]:
    """Runs whose sizes sum to at most `limit`, or else of one item, each with its sum."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total + size > limit and index > start:
            yield slice(start, index), total
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes)), total
