"""The process of a model that embeds or reranks. Its standard input is a socket to `serve`.

It exits when that socket closes or `serve` dies. If it cannot start, or the model's file changes,
it writes the reason to standard output and exits with CANNOT_START.
"""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from sdcpd.api.answers.embeddings import normalised
from sdcpd.api_errors import ApiError
from sdcpd.engine.encoder import LlamaEncoder, ModelInput
from sdcpd.engine.kernels.choice import attach_kernels
from sdcpd.engine.text.encoder_inputs import Framed
from sdcpd.errors import UserError
from sdcpd.models.held_file import check_unchanged
from sdcpd.models.token_types import TypedRows
from sdcpd.planning.hardware import keep_to_performance_cores
from sdcpd.planning.worker_plan import CANNOT_START
from sdcpd.processes.core_share import CoreShare
from sdcpd.processes.encoder_wire import (
    LENGTH,
    SLICE_TOKENS,
    Compute,
    EncoderCall,
    EncoderReply,
    EncoderWorkerPlan,
    Refusal,
    Tokenise,
    TokenisedInput,
    framed,
    max_read_characters,
)
from sdcpd.processes.log_format import log_to_stderr

PR_SET_PDEATHSIG = 1
_NOT_FINITE = Refusal("The model's output overflowed. Try another quantisation.", None, 500, None)

log = logging.getLogger("sdcpd.worker")


class EncoderService:
    def __init__(self, plan: EncoderWorkerPlan) -> None:
        path = Path(plan.file.path)
        self._plan = plan
        self._ranks = plan.file.kind == "reranker"
        self._max_characters = max_read_characters(plan.context)
        ours = attach_kernels(plan.kernels, uses_gpu=plan.gpu_layers != 0).ours
        self._encoder = LlamaEncoder(
            path, self._ranks, plan.context, plan.threads, plan.gpu_layers, ours
        )
        self._cores = CoreShare(plan.core_share)
        self._typed = TypedRows.of(path) if self._ranks else None
        # The first pass is slow, and shows whether llama.cpp can run this model at all.
        self._encoder.run([np.zeros(1, np.int32)])

    def answer(self, calls: list[EncoderCall]) -> list[EncoderReply]:
        replies, due = [], []
        for call in calls:
            reply = EncoderReply(call.inputs) if isinstance(call, Compute) else self._prepare(call)
            replies.append(reply)
            num_tokens = sum(each.num_tokens for each in reply.inputs)
            is_one_slice = len(reply.inputs) == 1 or 0 < num_tokens <= SLICE_TOKENS
            if isinstance(call, Compute) or (call.is_whole and is_one_slice):
                due.append(reply)
        self._compute(due)
        return replies

    def _compute(self, replies: list[EncoderReply]) -> None:
        inputs = [self._model_input(each) for reply in replies for each in reply.inputs]
        self._encoder.use_threads(self._cores.of(self._plan.threads))
        outputs = self._encoder.run(inputs)
        if np.isfinite(outputs).all():
            rows = outputs if self._ranks else normalised(outputs)
            for reply in replies:
                own, rows = np.split(rows, [len(reply.inputs)])
                reply.outputs = own.tobytes()
        elif len(replies) == 1:
            replies[0].refusal = _NOT_FINITE
        else:  # one input's NaN spreads to all that share its pass
            for reply in replies:
                self._compute([reply])

    def _model_input(self, prepared: TokenisedInput) -> ModelInput:
        tokens = np.frombuffer(prepared.tokens, np.int32)
        return self._typed.rows(tokens, prepared.second_start) if self._typed else tokens

    def _prepare(self, call: Tokenise) -> EncoderReply:
        signal.setitimer(signal.ITIMER_PROF, self._plan.tokenising_limit_s)
        try:
            return EncoderReply(
                [self._checked(call, *each) for each in enumerate(self._framed(call))]
            )
        except ApiError as error:
            return EncoderReply(refusal=Refusal(str(error), error.param, error.status, error.code))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _framed(self, call: Tokenise) -> list[Framed]:
        inputs = self._encoder.inputs
        if call.query is not None:
            return inputs.pairs(call.query, list(map(str, call.inputs)), call.limit)
        return [
            inputs.text(each, call.limit)
            if isinstance(each, str)
            else inputs.given(self._known_tokens(each.tokens, index), call.limit)
            for index, each in enumerate(call.inputs, call.first_index)
        ]

    def _known_tokens(self, data: bytes, index: int) -> list[int]:
        tokens = np.frombuffer(data, np.int32)
        size = self._encoder.inputs.vocabulary_size
        if len(unknown := tokens[(tokens < 0) | (tokens >= size)]):
            raise ApiError(
                f"Input {index} holds the token id {unknown[0]}, but {self._plan.name} has only "
                f"{size} tokens. Send text, or this model's own ids. LangChain's OpenAIEmbeddings "
                "sends OpenAI's ids unless it is given check_embedding_ctx_length=False.",
                "input",
            )
        return list(tokens.tolist())

    def _checked(self, call: Tokenise, position: int, each: Framed) -> TokenisedInput:
        index = call.first_index + position
        subject, param = f"Input {index}", "input"
        if call.query is not None:
            subject, param = f"Document {index}, with the query,", "documents"
        texts = (text for text in (call.inputs[position], call.query) if isinstance(text, str))
        is_partly_read = max(map(len, texts), default=0) > self._max_characters
        if not each.tokens:
            raise ApiError(f"{subject} has no tokens.", param)
        if len(each.tokens) > call.limit:
            problem = f"cannot be cut to {call.limit} tokens, which leaves no room for text."
        elif each.uncut_length > call.limit and not call.truncates:
            problem = (
                f"has {'at least ' * is_partly_read}{each.uncut_length} tokens, but "
                f"{self._plan.name} takes at most {call.limit}. Shorten it, or send "
                '"truncate": true to have it cut.'
            )
        elif is_partly_read and each.uncut_length <= call.limit:
            problem = f"has more than the {self._max_characters} characters that are read."
        else:
            return TokenisedInput(np.array(each.tokens, np.int32).tobytes(), each.second_start)
        raise ApiError(f"{subject} {problem}", param, code="context_length_exceeded")


def _receive(stream: BinaryIO, kind: Any) -> Any:
    """Raises EOFError once `serve` has closed its end."""

    def read(count: int) -> bytes:
        if len(data := stream.read(count)) < count:
            raise EOFError
        return data

    (length,) = LENGTH.unpack(read(LENGTH.size))
    return msgspec.msgpack.decode(read(length), type=kind)


def _serve(connection: socket.socket) -> None:
    stream = connection.makefile("rb")
    plan: EncoderWorkerPlan = _receive(stream, EncoderWorkerPlan)
    keep_to_performance_cores(plan.threads)
    log_to_stderr(plan.name, plan.log_level)
    try:
        service = EncoderService(plan)
    finally:
        # A changed file is also the better explanation for a load that failed.
        check_unchanged(plan.file)
    gc.freeze()
    connection.sendall(framed(None))
    while True:
        replies = service.answer(_receive(stream, list[EncoderCall]))
        check_unchanged(plan.file)
        connection.sendall(framed(replies))


def main() -> None:
    if sys.platform == "linux":  # reaches a worker that is frozen, or in a long pass
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            _serve(socket.socket(fileno=0))
    except UserError as error:
        print(error, flush=True)
        os._exit(CANNOT_START)
    except Exception:
        log.exception("The worker failed")
        os._exit(1)


if __name__ == "__main__":
    main()
