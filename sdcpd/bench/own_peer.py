"""A llama-server that a benchmark starts for itself."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from sdcpd.api_client import ApiClient
from sdcpd.bench.own_daemon import POLL_PERIOD_S, free_port
from sdcpd.errors import UserError

PEER = "llama-server"
START_LIMIT_S = 300
QUOTED_LOG_BYTES = 1000


@contextlib.asynccontextmanager
async def own_peer(
    program: Path, model: Path, flags: Sequence[str], folder: Path, log: Path
) -> AsyncIterator[ApiClient]:
    """Runs llama-server, or a program with its flags, on loopback."""
    port = free_port()
    with log.open("wb") as output:
        try:
            # ik_llama.cpp writes a further log into its working directory.
            process = await asyncio.create_subprocess_exec(
                program.absolute(),
                *("-m", str(model), "--host", "127.0.0.1", "--port", str(port), *flags),
                cwd=folder,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            raise UserError(f"{program} cannot be run: {error.strerror}.") from None
    try:
        api = ApiClient(f"http://127.0.0.1:{port}")
        if not await _has_started(process, api):
            ending = log.read_bytes()[-QUOTED_LOG_BYTES:].decode(errors="replace").strip()
            raise UserError(f"{program} did not start. Its output ends:\n{ending}")
        yield api
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _has_started(process: asyncio.subprocess.Process, api: ApiClient) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(START_LIMIT_S):
            while process.returncode is None:
                with contextlib.suppress(UserError):
                    await api.ask("GET", "/health")
                    return True
                await asyncio.sleep(POLL_PERIOD_S)
    return False
