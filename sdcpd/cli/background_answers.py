"""Gets a chat's answers as background responses, which outlive a connection and the daemon.

For the same reason, leaving does not stop one. So each is deleted, which also cancels it, however
its reading ends.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from http import HTTPStatus
from typing import Self

from sdcpd.api_client import BrokenOff, Json, Refused
from sdcpd.cli.client import DaemonClient, NotRunning
from sdcpd.cli.signals import exit_on_ending_signals, ignore_ending_signals
from sdcpd.cli.terminal_text import remark, show_duration
from sdcpd.errors import UserError

# The daemon writes to a stream at least every 10 s, so one that is silent for longer is lost.
SILENCE_LIMIT_S = 30
# How long a daemon may stay away. The clock stands still while the machine sleeps.
RETURN_LIMIT_S = 300
RETRY_S = 0.25
# How often in a row a daemon may return, and be lost again before it has sent anything new.
MAX_FRUITLESS_RETURNS = 20
# A command that ends waits this long for its deletions. A service may take 10 s to start again.
LEAVE_LIMIT_S = 15
UNREMARKED_WAIT_S = 2

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_UNFINISHED = ("queued", "in_progress")
# The daemon that refused an old key may have gone again, and its new key with it.
_PASSING_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.SERVICE_UNAVAILABLE)


class BackgroundAnswers:
    """The answers of one command. The block ends once the daemon has deleted them all."""

    def __init__(self, daemon: DaemonClient) -> None:
        self._daemon = daemon
        self._keepers: list[_Keeper] = []

    def __enter__(self) -> Self:
        exit_on_ending_signals()
        return self

    def ask(self, body: Json, on_event: Callable[[Json], None]) -> Json:
        """Hands over each event once, and returns the response as it ended. Raises UserError."""
        # An answer must not wait on disk for the next start of a daemon that ends with its chat.
        body = body | {"background": True, "store": self._daemon.own_process is None}
        keeper = _Keeper(self._daemon, body)
        self._keepers = [*(each for each in self._keepers if not each.is_settled), keeper]
        try:
            keeper.start()
            reader = _Reader(self._daemon, keeper.path.result(), on_event)
            return reader.read_to_end()
        finally:
            keeper.is_unwanted.set()

    def __exit__(self, *_: object) -> None:
        ignore_ending_signals()
        try:
            if not self._settle_within(UNREMARKED_WAIT_S):
                _remark_if_heard("Waiting for the daemon to drop the answer. Ctrl-C leaves now.")
                self._settle_within(LEAVE_LIMIT_S - UNREMARKED_WAIT_S)
        finally:
            if not all(keeper.is_settled for keeper in self._keepers):
                _remark_if_heard(
                    "The daemon could not be told to drop the answer, and may finish and keep it. "
                    "While the daemon is stopped, `sdcpd cache clear` deletes it."
                )

    def _settle_within(self, limit_s: float) -> bool:
        deadline = time.monotonic() + limit_s
        for keeper in self._keepers:
            if keeper.is_alive():
                keeper.join(max(0, deadline - time.monotonic()))
        return not any(keeper.is_alive() for keeper in self._keepers)


class _Keeper(threading.Thread):
    """Creates a response, and deletes it once it is unwanted.

    In a thread no signal can come between the two, not even while the id is on its way. And the
    chat goes on while a deletion waits for a daemon that is away.
    """

    def __init__(self, daemon: DaemonClient, body: Json) -> None:
        super().__init__(daemon=True)
        # Long chats with many images take time to read, so this one waits as long as any call.
        self._creator = daemon.another()
        self._deleter = daemon.another(SILENCE_LIMIT_S)
        self._body = body
        self.path: Future[str] = Future()
        self.is_unwanted = threading.Event()
        self.is_settled = False

    def run(self) -> None:
        # Only the main thread acts on signals, and one that went here would not wake it.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGHUP, signal.SIGTERM))
        try:
            created = self._creator.ask("POST", "/v1/responses", self._body)
            path = f"/v1/responses/{created['id']}"
        except Exception as error:
            self.is_settled = True
            self.path.set_exception(error)
            return
        self.path.set_result(path)
        self.is_unwanted.wait()
        with contextlib.suppress(UserError):
            with contextlib.suppress(_Gone):
                _call_patiently(self._deleter, partial(self._deleter.ask, "DELETE", path))
            self.is_settled = True


class _Reader:
    """Reads a response's events, over as many connections as that takes."""

    def __init__(self, daemon: DaemonClient, path: str, on_event: Callable[[Json], None]) -> None:
        self._daemon = daemon.another(SILENCE_LIMIT_S)
        self._path = path
        self._on_event = on_event
        self._latest: Json | None = None
        self._num_fruitless_returns = 0

    def read_to_end(self) -> Json:
        while True:
            after = f"&starting_after={self._latest['sequence_number']}" if self._latest else ""
            try:
                self._daemon.follow_events(f"{self._path}?stream=true{after}", self._take)
            except UserError as error:
                _raise_unless_passing(error)
            if self._latest and self._latest["type"] in _LAST_EVENTS:
                return dict(self._latest["response"])
            self._wait_for_daemon()

    def _take(self, event: Json) -> None:
        self._latest = event
        self._num_fruitless_returns = 0
        self._on_event(event)

    def _wait_for_daemon(self) -> None:
        if self._num_fruitless_returns == MAX_FRUITLESS_RETURNS:
            raise UserError(f"The connection broke {MAX_FRUITLESS_RETURNS} times with no progress.")
        self._num_fruitless_returns += 1
        wait = show_duration(RETURN_LIMIT_S)
        remark(f"\nThe connection broke. Waiting up to {wait} for the daemon; Ctrl-C gives up.")
        time.sleep(RETRY_S)
        _call_patiently(self._daemon, self._check_return)
        remark("The daemon is back.")

    def _check_return(self) -> None:
        """A daemon that is stopping still answers, but has left a stored response to the next."""
        response = self._daemon.ask("GET", self._path)
        may_be_left = response["store"] and response["status"] in _UNFINISHED
        if may_be_left and self._daemon.ask("GET", "/status")["status"] == "stopping":
            raise NotRunning("It is still stopping.")


class _Gone(UserError):
    """The response no longer exists."""


def _call_patiently(daemon: DaemonClient, call: Callable[[], object]) -> None:
    """Repeats a call about a response until the daemon answers. Raises UserError."""
    deadline = time.monotonic() + RETURN_LIMIT_S
    while True:
        try:
            call()
            return
        except UserError as error:
            _raise_unless_passing(error)
            cause = str(error)
        if daemon.own_process and daemon.own_process.poll() is not None:
            raise _Gone("The daemon that was started for this chat has ended.")
        if time.monotonic() >= deadline:
            wait = show_duration(RETURN_LIMIT_S)
            raise UserError(f"The daemon did not come back within {wait}. {cause}")
        time.sleep(RETRY_S)


def _raise_unless_passing(error: UserError) -> None:
    status = error.status if isinstance(error, Refused) else None
    if status == HTTPStatus.NOT_FOUND:
        raise _Gone(
            "The daemon no longer has the answer. It was deleted, or not stored, "
            "as with `response_hours = 0`."
        )
    if not (isinstance(error, NotRunning | BrokenOff) or status in _PASSING_REFUSALS):
        raise error


def _remark_if_heard(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal or the pipe may be what has gone.
        remark(text)
