"""What passes between `serve`, a fork server and its children, besides calls."""

import struct
from dataclasses import dataclass, field
from typing import Any

# On a child's lifeline: its process id at first, and its exit code and last activity in the end.
BIRTH = struct.Struct("!i")
DEATH = struct.Struct("!iB")
# To the fork server, with a new child's two sockets: the warm-ups that it needs.
ORDER = struct.Struct("!B")


class NeedsWarmUp(Exception):
    """The call needs something that is slow to build, and that all children can share.

    Before each later fork, the fork server passes every flag that has been asked for to the
    service's `warm_up` method, outside any time limit. The call is then made again in a new child.
    """

    def __init__(self, flag: int) -> None:
        super().__init__(flag)
        self.flag = flag


class CallFailed(Exception):
    """A bug in a child. The message is its traceback."""


@dataclass
class Reply:
    """What a child answers to a call: the method's result, or the error that it raised."""

    value: Any = None
    error: Exception | None = None
    # Logger, level and message. A child has no log of its own.
    log_lines: list[tuple[str, int, str]] = field(default_factory=list)
    # The child has grown, and only its end gives that memory back.
    is_last: bool = False
