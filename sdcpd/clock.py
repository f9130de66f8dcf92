"""The event loop's clock, which a simulation can replace."""

import asyncio


def now() -> float:
    return asyncio.get_running_loop().time()
