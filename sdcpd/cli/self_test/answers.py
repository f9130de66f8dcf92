"""Checks that drafts, other clients, the cache and a failover do not change a daemon's answers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from sdcpd.api_client import Json
from sdcpd.bench.own_daemon import POLL_PERIOD_S, OwnDaemon, is_whole
from sdcpd.bench.round_cost import ALWAYS_DRAFTED
from sdcpd.cli.self_test.reference import (
    TOLERANCES,
    CheckFailed,
    check_choices,
    random_text,
    reference_logits,
    token_ids,
)

ANSWER_TOKENS = 40
SHORT_PROMPT_TOKENS, LONG_PROMPT_TOKENS = 24, 150
NUM_CLIENTS = 3
# A quick machine may end an answer before its verifier is killed, and then gets a longer one.
FAILOVER_TOKENS = (ANSWER_TOKENS, 250, 1500)
KILLED_AFTER_TOKENS = 8
SAVING_LIMIT_S = 20
# A hybrid's last checkpoint may lie a little before the prompt's end.
MIN_CACHED_SHARE = 0.8
SAMPLED_TOP_K = 5

UNDRAFTED: Json = {"speculative": False}
CACHED: Json = {"cache_prompt": True}
SAMPLED: Json = {"temperature": 0.8, "top_k": SAMPLED_TOP_K, "top_p": 0.95, "seed": 1}


@dataclass(frozen=True)
class Question:
    """All that an answer's text may depend on."""

    seed: int
    prompt_tokens: int = SHORT_PROMPT_TOKENS
    max_tokens: int = ANSWER_TOKENS
    is_sampled: bool = False

    @property
    def prompt(self) -> list[int]:
        return random_text(self.prompt_tokens, self.seed)


# It is asked before the failover and after it.
CACHED_QUESTION = Question(0, LONG_PROMPT_TOKENS)


@dataclass(frozen=True)
class Answer:
    question: Question
    tokens: list[int] = field(default_factory=list)
    timings: Json = field(default_factory=dict)


class AnswerChecks:
    """Each check returns what it proved, or raises UserError. Run them in the order of `all`."""

    def __init__(self, daemon: OwnDaemon, model: Path, kv_type: str) -> None:
        self._daemon, self._model, self._kv_type = daemon, model, kv_type
        self._ids = token_ids()
        self.all = {
            "speculation": self.speculation,
            "cache": self.cache,
            "failover": self.failover,
            "saved cache": self.saved_cache,
        }

    async def describe_workers(self) -> str:
        status = await self._status()
        where = [f"{each['role']} on {each['kernels']}" for each in status["instances"][1:]]
        is_exact = _verifier_in(status)["identical_output"]
        return f"{', '.join(where)}; identical text is {'' if is_exact else 'not '}promised"

    async def speculation(self) -> str:
        questions = [Question(1 + n, is_sampled=n == 0) for n in range(NUM_CLIENTS)]
        alone = await self._ask(questions[-1], ALWAYS_DRAFTED)
        together = await asyncio.gather(*(self._ask(each, ALWAYS_DRAFTED) for each in questions))
        answers = [alone, *together]
        drafted = sum(each.timings["draft_n"] for each in answers)
        accepted = sum(each.timings["draft_n_accepted"] for each in answers)
        counts = f"{accepted} of {drafted} drafted tokens accepted"
        if not 0 < accepted < drafted:
            raise CheckFailed(f"{counts}, but some should be and some not.")
        return f"{counts}, alone and with {NUM_CLIENTS} clients; {await self._judge(*answers)}"

    async def cache(self) -> str:
        first, second = [await self._ask(CACHED_QUESTION, CACHED | UNDRAFTED) for _ in range(2)]
        return f"{_reuse(second)}; {await self._judge(first, second)}"

    async def failover(self) -> str:
        await self._wait_for_saved_kv()
        victim = None
        for max_tokens in FAILOVER_TOKENS:
            question = Question(1 + NUM_CLIENTS, max_tokens=max_tokens)
            # If the last answer ended before the kill took effect, that verifier may still show.
            killed = victim.pid if victim else None
            while (pid := _verifier_in(await self._status())["pid"]) == killed:
                await asyncio.sleep(POLL_PERIOD_S)
            victim = psutil.Process(pid)
            answer = await self._ask(question, ALWAYS_DRAFTED, victim.kill)
            if answer.timings["failovers"]:
                return f"verifier killed in mid-answer; {await self._judge(answer)}"
        raise CheckFailed("The verifier was killed, but no answer reported a failover.")

    async def saved_cache(self) -> str:
        await self._status()
        answer = await self._ask(CACHED_QUESTION, CACHED | UNDRAFTED)
        tiers = (await self._status())["cache"]
        if not (tiers["memory"]["hits"] or tiers["disk"]["hits"]):
            raise CheckFailed("The new verifier loaded none of the KV that the old one had saved.")
        return f"{_reuse(answer)} by the new verifier; {await self._judge(answer)}"

    async def _status(self) -> Any:
        """Returns /status once every worker is ready. It does not wait for a daemon in trouble."""
        while not is_whole(status := await self._daemon.server.api.ask("GET", "/status")):
            if status["problem"]:
                raise CheckFailed(status["problem"])
            await asyncio.sleep(POLL_PERIOD_S)
        return status

    async def _wait_for_saved_kv(self) -> None:
        """Waits until the store holds KV and gets no more. Whether that is enough shows later."""
        before = 0
        for _ in range(round(SAVING_LIMIT_S / POLL_PERIOD_S)):
            tiers = (await self._status())["cache"]
            if (saved := tiers["memory"]["bytes"] + tiers["disk"]["bytes"]) == before > 0:
                return
            before = saved
            await asyncio.sleep(POLL_PERIOD_S)

    async def _judge(self, *answers: Answer) -> str:
        """Compares answers with plain ones, and every token of either with the reference."""
        questions = dict.fromkeys(each.question for each in answers)
        plain = {question: await self._ask(question, UNDRAFTED) for question in questions}
        changed = [each for each in answers if each.tokens != plain[each.question].tokens]
        is_exact = _verifier_in(await self._status())["identical_output"]
        if changed and is_exact:
            raise CheckFailed(
                f"{len(changed)} of {len(answers)} answers differ from those of plain decoding, "
                "though these kernels promise the same text."
            )
        await asyncio.to_thread(self._hold_against_reference, [*plain.values(), *changed])
        if is_exact:
            return "same text as plain decoding"
        same = f"{len(answers) - len(changed)} of {len(answers)} texts as plain decoding"
        return f"every token is the reference's or a near tie; {same}"

    def _hold_against_reference(self, answers: list[Answer]) -> None:
        texts = [each.question.prompt + each.tokens[:-1] for each in answers]
        logits = reference_logits(self._model, self._kv_type, texts)
        for answer, rows in zip(answers, logits, strict=True):
            top_k = SAMPLED_TOP_K if answer.question.is_sampled else 1
            check_choices(
                answer.tokens, rows[-len(answer.tokens) :], top_k, TOLERANCES[self._kv_type]
            )

    async def _ask(
        self, question: Question, fields: Json, in_mid_answer: Callable[[], None] = lambda: None
    ) -> Answer:
        answer = Answer(question)

        def take(chunk: Json) -> None:
            answer.timings.update(chunk.get("timings", {}))
            for token in chunk["choices"][0]["token_origins"]["tokens"]:
                if token["text"] not in self._ids:
                    raise CheckFailed(
                        f"Token {len(answer.tokens)} is one that the model never writes."
                    )
                answer.tokens.append(self._ids[token["text"]])
                if len(answer.tokens) == KILLED_AFTER_TOKENS:
                    in_mid_answer()

        body = {"prompt": question.prompt, "max_tokens": question.max_tokens, "token_origins": True}
        sampling = SAMPLED if question.is_sampled else {"temperature": 0}
        body |= {"cache_prompt": False} | sampling | fields
        await self._daemon.server.api.chat(body, take, "/v1/completions")
        if len(answer.tokens) != question.max_tokens:
            raise CheckFailed(
                f"An answer had {len(answer.tokens)} of {question.max_tokens} tokens."
            )
        return answer


def _reuse(answer: Answer) -> str:
    cached, whole = answer.timings["cache_n"], answer.question.prompt_tokens
    counts = f"{cached} of a prompt's {whole} tokens reused"
    if cached < MIN_CACHED_SHARE * whole:
        raise CheckFailed(f"Only {counts}.")
    return counts


def _verifier_in(status: Any) -> Any:
    return next(each for each in status["instances"] if each["role"] == "verifier")
