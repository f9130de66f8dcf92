"""Starting and stopping: signals, limits and listening sockets."""

import asyncio
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from sdcpd.errors import UserError
from sdcpd.serve.address_space import within_address_space
from sdcpd.transport.accepting import raise_descriptor_limit
from sdcpd.transport.server import listen

Signals = asyncio.Queue[int]


def run_with_signals(work: Callable[[Signals], Coroutine[Any, Any, None]]) -> None:
    """Runs `work` on a new loop, with a queue that receives SIGTERM, SIGHUP and Ctrl-C."""
    raise_descriptor_limit()

    async def run() -> None:
        signals = Signals()
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        await work(signals)

    with within_address_space():
        asyncio.run(run())


def listen_or_explain(host: str, port: int, setting: str) -> socket.socket:
    try:
        return listen(host, port)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {host} port {port}: {error}. Free it, or change {setting}."
        ) from None
