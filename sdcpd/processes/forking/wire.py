"""What passes between `serve`, a fork server and its children.

All three run the same code as the same user, over sockets that nobody else holds, so values
travel as pickles.
"""

import struct
from dataclasses import dataclass, field
from typing import Any

# Before each call and each reply: its length in bytes.
LENGTH = struct.Struct("!Q")
# On a child's lifeline: its process id at first, and its exit code and last activity in the end.
BIRTH = struct.Struct("!i")
DEATH = struct.Struct("!iB")
# On the fork server's control socket, with a new child's two sockets: the warm-ups that it needs.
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
    value: Any = None
    error: Exception | None = None
    # Logger, level and message. A child has no log of its own.
    log_lines: list[tuple[str, int, str]] = field(default_factory=list)
    # The child has grown, and only its end gives that memory back.
    is_last: bool = False
