"""Progress on standard error: a bar on a terminal, and a line for every tenth in a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

# (done, total)
Report = Callable[[int, int], None]


@contextlib.contextmanager
def progress(label: str) -> Iterator[Report]:
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(escape(label), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    shown = -1

    def report(done: int, total: int) -> None:
        nonlocal shown
        tenths = 10 * done // max(total, 1)
        if tenths > shown:
            shown = tenths
            print(f"{label}: {10 * tenths}%", file=sys.stderr, flush=True)

    yield report
