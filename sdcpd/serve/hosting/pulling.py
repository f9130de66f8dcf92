"""Pulls a model in a process of its own, which can be stopped at any moment."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from sdcpd.errors import UserError
from sdcpd.models.identity import ModelFile
from sdcpd.models.spec import Repository, parse_spec
from sdcpd.models.store import ModelStore
from sdcpd.prompting.request import Json
from sdcpd.tasks import uninterrupted


async def obtain_model(
    text: str,
    models_dir: Path,
    announce: Callable[[str], None] = lambda news: None,
    with_drafter: bool = False,
) -> ModelFile:
    """Identifies the model that a SPEC names, after pulling it if it is not here.

    With `with_drafter`, a pull from the hub fetches the general drafter too.
    """
    spec = parse_spec(text)
    store = ModelStore(models_dir)
    if store.find(spec) is None:
        announce(f"Pulling {spec.name}; only a first start has to")
        pull = await _start(text, models_dir, with_drafter, stdout=asyncio.subprocess.DEVNULL)
        try:
            if await pull.wait():
                raise UserError(f"{spec.name} could not be pulled.")
        finally:
            await _end(pull)
    return await asyncio.to_thread(store.identify, spec)


async def pull_from_hub(
    spec: Repository, models_dir: Path, with_drafter: bool, report: Callable[[Json], None]
) -> None:
    """`report` gets the progress that `sdcpd pull --json` prints. Raises UserError."""
    # As a link, so that no folder here can be taken for it.
    link = f"https://huggingface.co/{spec.name}"
    pull = await _start(link, models_dir, with_drafter, "--json", stdout=asyncio.subprocess.PIPE)
    try:
        while pull.stdout and (line := await pull.stdout.readline()):
            event = json.loads(line)
            if "error" in event:
                raise UserError(event["error"])
            if "total" in event:
                report(event)
        if await pull.wait():
            raise UserError(f"{spec.name} could not be pulled. See the server's log.")
    finally:
        await _end(pull)


async def _start(
    spec: str, models_dir: Path, with_drafter: bool, *flags: str, stdout: int
) -> asyncio.subprocess.Process:
    drafter_flag = "--drafter" if with_drafter else "--no-drafter"
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "sdcpd", "pull", drafter_flag, *flags, "--", spec),
        stdout=stdout,
        env=os.environ | {"SDCPD_MODELS_DIR": str(models_dir)},
    )


async def _end(pull: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        pull.kill()
    await uninterrupted(pull.communicate())
