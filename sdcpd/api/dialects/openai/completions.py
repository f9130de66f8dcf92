"""/v1/completions."""

from collections import Counter

from sdcpd.api.answers.answer import Answer, Step, joined
from sdcpd.api.dialects.common.bodies import TURN_CONTROLS, read_json
from sdcpd.api.dialects.openai.choices import MAX_CHOICES, Alternatives, ChoiceFields, Choices
from sdcpd.api_errors import ApiError, unsupported
from sdcpd.prompting.request import Infill, Json, Prompt


class _Body(ChoiceFields, kw_only=True):
    prompt: str | list[int | str | list[int]]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: Alternatives | bool | None = None

    def prompts(self) -> list[Prompt]:
        given = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        ids = tuple(item for item in given if isinstance(item, int))
        several = [p if isinstance(p, str) else tuple(p) for p in given if not isinstance(p, int)]
        if ids and several:
            raise ApiError("`prompt` mixes token ids with whole prompts.", "prompt")
        prompts = several or [ids]
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise ApiError(f"A request may ask for {MAX_CHOICES} choices at most.", "prompt")
        if not self.suffix:
            return [*prompts]
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise unsupported("`suffix` with a prompt of token ids", "suffix")
        return [Infill(str(prompt), self.suffix) for prompt in prompts]


class TextCompletion(Choices):
    """A request to /v1/completions, and its reply."""

    id_prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, data: bytes) -> None:
        body = read_json(data, _Body, {**TURN_CONTROLS, "tools": ([],), "top_logprobs": (0,)})
        wants_logprobs = body.logprobs is not None and body.logprobs is not False
        alternatives = int(body.logprobs or 0) if wants_logprobs else None
        if body.echo and (wants_logprobs or body.suffix):
            raise unsupported("`echo` with `logprobs` or `suffix`", "echo")
        requests = [each for p in body.prompts() for each in body.choices(p, alternatives)]
        super().__init__(body, requests, dropped=[])
        self._has_logprobs = wants_logprobs
        self._to_echo = set(range(len(self.requests)) if body.echo else ())
        self._offsets: Counter[int] = Counter()

    def chunk(self, index: int, answer: Answer, step: Step) -> Json:
        text = joined(step.pieces, "text")
        if index in self._to_echo:
            self._to_echo.remove(index)
            prompt = self.requests[index].prompt
            if not isinstance(prompt, str):
                prompt = answer.tokenizer.decode(answer.job.prompt)
            text = prompt + text
        logprobs = self._logprobs(index, answer, step) if self._has_logprobs else None
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, index: int, answer: Answer, step: Step) -> Json:
        def spelled(token: int) -> str:
            return answer.tokenizer.decode([token])

        offsets = []
        for token in step.tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(spelled(token.id))
        logprobs = [token.logprob for token in step.tokens if token.logprob]
        return {
            "tokens": [spelled(token.id) for token in step.tokens],
            "token_logprobs": [logprob.value for logprob in logprobs],
            "top_logprobs": [{spelled(t): v for t, v in logprob.top} for logprob in logprobs],
            "text_offset": offsets,
        }
