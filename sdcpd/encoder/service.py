"""Tokenises, checks and computes what `serve` sends to an encoder's worker."""

from pathlib import Path

import numpy as np

from sdcpd.api_errors import ApiError
from sdcpd.engine.encoder import LlamaEncoder, ModelInput
from sdcpd.engine.kernels.choice import attach_kernels
from sdcpd.engine.text.encoder_inputs import Framed
from sdcpd.models.token_types import TypedRows
from sdcpd.planning.encoder_plan import EncoderPlan
from sdcpd.processes.core_share import CoreShare
from sdcpd.processes.encoder_wire import (
    SLICE_TOKENS,
    Compute,
    EncoderCall,
    EncoderReply,
    Tokenise,
    TokenisedInput,
    max_read_characters,
)
from sdcpd.processes.in_child import processor_time_limit
from sdcpd.vectors import normalised

_NOT_FINITE = ApiError("The model's output overflowed. Try another quantisation.", status=500)


class EncoderService:
    """Loads the model, and answers calls with it. Those that come together share a pass."""

    def __init__(self, plan: EncoderPlan) -> None:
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
            reply = EncoderReply(call.inputs) if isinstance(call, Compute) else self._tokenise(call)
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

    def _model_input(self, tokenised: TokenisedInput) -> ModelInput:
        tokens = np.frombuffer(tokenised.tokens, np.int32)
        return self._typed.rows(tokens, tokenised.second_start) if self._typed else tokens

    def _tokenise(self, call: Tokenise) -> EncoderReply:
        try:
            with processor_time_limit(self._plan.tokenising_limit_s):
                framed = enumerate(self._framed(call))
                return EncoderReply([self._checked(call, *each) for each in framed])
        except ApiError as error:
            return EncoderReply(refusal=error)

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
        name, size = self._plan.entry.name, self._encoder.inputs.vocabulary_size
        if len(unknown := tokens[(tokens < 0) | (tokens >= size)]):
            raise ApiError(
                f"Input {index} holds the token id {unknown[0]}, but {name} has only "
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
                f"{self._plan.entry.name} takes at most {call.limit}. Shorten it, or send "
                '"truncate": true to have it cut.'
            )
        elif is_partly_read and each.uncut_length <= call.limit:
            problem = f"has more than the {self._max_characters} characters that are read."
        else:
            return TokenisedInput(np.array(each.tokens, np.int32).tobytes(), each.second_start)
        raise ApiError(f"{subject} {problem}", param, code="context_length_exceeded")
