"""Runs every check in turn, and makes a line of the report from each."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

import psutil

from sdcpd.bench import short_passes
from sdcpd.bench.prompts import nonsense
from sdcpd.bench.round_cost import ALWAYS_DRAFTED, round_cost_ms
from sdcpd.cli.finding import Finding
from sdcpd.cli.self_test.answers import AnswerChecks
from sdcpd.cli.self_test.images import check_images
from sdcpd.cli.self_test.machine import describe_machine
from sdcpd.cli.self_test.reference import check_logits
from sdcpd.cli.self_test.sandbox import FAMILY_NAMES, Sandbox
from sdcpd.config.settings import Config
from sdcpd.errors import UserError

# With what each mixes in, these have F16, Q4_0, Q8_0, Q2_K to Q6_K, IQ4_XS and MXFP4.
WEIGHTS = {
    "llama": ("F16", "Q8_0", "Q4_0", "Q2_K", "Q4_K_M", "Q5_K_M", "IQ4_XS"),
    "qwen3moe": ("Q4_K_M", "MXFP4_MOE"),
    "qwen35": ("Q4_K_M",),
}
SERVED_KIND = "Q4_K_M"
# A draft model that agrees on about two tokens of three.
DRAFT_BLUR = 0.2
# Far more than a check needs, even under an emulator.
CHECK_LIMIT_S = 300
# The rounds of one answer fill about the time to the workers' next report, whatever the speed.
ROUND_STEPS, ROUND_ANSWER_S = 3, 1.0
ROUND_TRIAL_TOKENS, MIN_ROUND_TOKENS, MAX_ROUND_TOKENS = 12, 32, 1000
FOLDERS_OF_A_PATH = re.compile(r"(?<![\w/])/(?:[^\s/]+/)+")


class NotTimed(Exception):
    """A measurement was lost in noise, as on a busy machine. That shows no fault."""


class SelfTest:
    """Hands each finding to `report` as it is made. A check that fails stops no other."""

    def __init__(self, sandbox: Sandbox, report: Callable[[Finding], None]) -> None:
        self._sandbox, self._report = sandbox, report
        self._num_problems = 0

    async def run(self) -> None:
        started = time.monotonic()
        for finding in await asyncio.to_thread(list, describe_machine(self._sandbox)):
            self._say(finding)
        for architecture, kinds in WEIGHTS.items():
            for kind in kinds:
                await self.check_kernels(architecture, kind)
        for architecture in WEIGHTS:
            await self.check_answers(architecture)
        await self.check_images()
        await self.check_round()
        spent = f"in {time.monotonic() - started:.0f} s"
        if self._num_problems:
            self._say(
                Finding("result", "problem", f"{self._num_problems} of these failed, {spent}")
            )
        else:
            self._say(Finding("result", "ok", f"every check passed, {spent}"))

    async def check_kernels(self, architecture: str, kind: str) -> None:
        def check() -> str:
            return check_logits(self._sandbox, self._sandbox.model(architecture, kind))

        label = f"{FAMILY_NAMES[architecture]} {kind}"
        await self._check("kernels", label, lambda: asyncio.to_thread(check))

    async def check_answers(self, architecture: str) -> None:
        sandbox, label = self._sandbox, FAMILY_NAMES[architecture]
        checks: dict[str, Callable[[], Awaitable[str]]] = {}
        async with contextlib.AsyncExitStack() as stack:

            async def start() -> str:
                model = await asyncio.to_thread(sandbox.model, architecture, SERVED_KIND)
                draft = await asyncio.to_thread(
                    sandbox.model, architecture, SERVED_KIND, DRAFT_BLUR
                )
                daemon = await stack.enter_async_context(sandbox.daemon(model, draft))
                answers = AnswerChecks(daemon, model, sandbox.config.kv_type)
                checks.update(answers.all)
                return await answers.describe_workers()

            await self._check("daemon", label, start)
            for subject, check in checks.items():
                await self._check(subject, label, check)

    async def check_images(self) -> None:
        await self._check("images", "", lambda: check_images(self._sandbox))

    async def check_round(self) -> None:
        await self._check("round", "", self._round_cost)

    async def _round_cost(self) -> str:
        folder, fields, prompts = self._sandbox.folder, short_passes.SAMPLED, nonsense()
        model = await asyncio.to_thread(short_passes.MODEL.write, folder / "short.gguf")
        # The model drafts for itself, which spares writing a second one.
        async with self._sandbox.daemon(model, model) as daemon:
            for _ in range(2):  # the first is slower
                trial = await daemon.ask(
                    next(prompts), **fields, **ALWAYS_DRAFTED, max_tokens=ROUND_TRIAL_TOKENS
                )
            fitting = round(ROUND_ANSWER_S * trial.num_timed_tokens / trial.decode_s)
            length = min(max(MIN_ROUND_TOKENS, fitting), MAX_ROUND_TOKENS)
            cost = await round_cost_ms(daemon, range(ROUND_STEPS), prompts, fields, length)
        if cost.interval is None:  # without one of the steps, it would not be above zero
            raise NotTimed("too small to tell beside the scatter of the passes' own times")
        return f"{cost.shown(' ms')} outside the models, sampled and with a draft"

    async def _check(self, subject: str, label: str, check: Callable[[], Awaitable[str]]) -> None:
        started = time.monotonic()
        try:
            async with asyncio.timeout(CHECK_LIMIT_S):
                finding = Finding(subject, "ok", await check())
        except NotTimed as error:
            finding = Finding(subject, "note", str(error))
        except (UserError, OSError, psutil.Error) as error:  # A TimeoutError is an OSError.
            reason = str(error) or f"It did not end within {CHECK_LIMIT_S} s."
            finding = Finding(subject, "problem", " ".join([reason, *self._sandbox.logged()]))
        detail = f"{label}: {finding.detail}" if label else finding.detail
        self._say(replace(finding, detail=f"{detail} [{time.monotonic() - started:.1f} s]"))

    def _say(self, finding: Finding) -> None:
        self._num_problems += finding.verdict == "problem"
        self._report(replace(finding, detail=without_folders(finding.detail, self._sandbox.folder)))


def without_folders(text: str, own: Path) -> str:
    """Leaves only the file's name of each path, since a folder's may tell who the user is."""
    for known in (own, sys.prefix, os.path.expanduser("~")):  # These may have spaces in them.
        text = text.replace(f"{known}/", "/folder/") if str(known) != "/" else text
    return FOLDERS_OF_A_PATH.sub(".../", text)


def run_self_test(config: Config, report: Callable[[Finding], None]) -> None:
    async def run(folder: Path) -> None:
        task = asyncio.create_task(SelfTest(Sandbox(folder, config), report).run())
        # So that its daemons and its folder go with it.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await task

    with tempfile.TemporaryDirectory(prefix="sdcpd-") as folder:
        try:
            asyncio.run(run(Path(folder)))
        except asyncio.CancelledError:
            raise UserError("Stopped before every check had run.") from None
