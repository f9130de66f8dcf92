"""Lets a command tidy up when its terminal closes, or when it is told to end."""

import signal
import sys

_ENDING = (signal.SIGHUP, signal.SIGTERM)


def exit_on_ending_signals() -> None:
    """Has the first such signal raise SystemExit, unless it is ignored, as under `nohup`."""
    for number in _ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit)


def ignore_ending_signals() -> None:
    """Is for a command that is on its way out. A terminal that closes may send several."""
    for number in _ENDING:
        signal.signal(number, signal.SIG_IGN)


def _exit(number: int, _: object) -> None:
    ignore_ending_signals()
    sys.exit(128 + number)
