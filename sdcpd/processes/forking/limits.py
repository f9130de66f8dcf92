"""What one call in a child process may use, and how going beyond it is explained to the client."""

import contextlib
import mmap
import signal
from collections.abc import Iterator
from enum import IntEnum

from sdcpd.api_errors import ApiError
from sdcpd.sizes import show_size

# Processor time, so that neither a busy machine nor a queue counts against a request.
TIME_LIMIT_S = 4.0
# Beyond what the child shares with the fork server.
MEMORY_LIMIT_BYTES = 1 << 30
# A quarter of the stack on which verifiers and drafters compile the same grammars, so a grammar
# that gets through here cannot overflow theirs.
STACK_BYTES = 2 << 20
# Beyond the size of the call, since the images in a body come back.
MAX_RESULT_BYTES = 64 << 20


class Activity(IntEnum):
    """What a child is doing, so that an error can name the work that went too far."""

    PREPARING = 0
    PARSING = 1
    RENDERING = 2
    TOKENISING = 3
    COMPILING = 4
    DECODING = 5


_SUBJECTS = {
    Activity.PREPARING: "Preparing the request",
    Activity.PARSING: "Parsing the body",
    Activity.RENDERING: "The model's chat template",
    Activity.TOKENISING: "Tokenising the text",
    Activity.COMPILING: "Compiling the schemas or the grammar",
    Activity.DECODING: "Decoding the image",
}
_NO_MEMORY = f"built a value that is too large for its {MEMORY_LIMIT_BYTES >> 30} GiB of memory"

_current: bytearray | mmap.mmap = bytearray(1)


def record_activity_in(memory: mmap.mmap) -> None:
    """Makes `doing` write to `memory`, which the fork server can read after this process dies."""
    global _current
    _current = memory


@contextlib.contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Names the work inside, in case it is the death of the process or exhausts its memory."""
    outer = _current[0]
    _current[0] = activity
    try:
        yield
    except MemoryError:
        raise exceeded(activity, _NO_MEMORY) from None
    finally:
        _current[0] = outer


@contextlib.contextmanager
def extra_time(seconds: float) -> Iterator[None]:
    """Leaves up to `seconds` of the block out of the time limit. What it does not use is lost."""
    before_s, _ = signal.getitimer(signal.ITIMER_PROF)
    if not before_s:  # no limit is running
        yield
        return
    signal.setitimer(signal.ITIMER_PROF, before_s + seconds)
    try:
        yield
    finally:
        left_s, _ = signal.getitimer(signal.ITIMER_PROF)
        signal.setitimer(signal.ITIMER_PROF, min(before_s, left_s))


def refund(seconds: float) -> None:
    """Gives back time that was well spent. No more than the whole limit can be saved up."""
    left_s, _ = signal.getitimer(signal.ITIMER_PROF)
    if left_s:
        signal.setitimer(signal.ITIMER_PROF, min(TIME_LIMIT_S, left_s + seconds))


def explain_death(activity: Activity, exit_code: int) -> ApiError:
    """Words a child's death as the client's error. `exit_code` is negative for a signal."""
    overflow = "overflowed its stack, as happens with very deep nesting or a long chain of `$ref`"
    causes = {
        -signal.SIGPROF: f"ran for more than {TIME_LIMIT_S:g} seconds of processor time",
        -signal.SIGSEGV: overflow,
        -signal.SIGBUS: overflow,
        # Rust and C++ both abort when an allocation fails.
        -signal.SIGABRT: f"{_NO_MEMORY}, or crashed",
        -signal.SIGKILL: "was killed twice, probably for lack of memory",
    }
    return exceeded(activity, causes.get(exit_code, f"crashed with status {exit_code}"))


def explain_shortage(activity: Activity, allowance_bytes: int) -> ApiError:
    cause = f"needs more than the {show_size(allowance_bytes)} of memory that the models leave free"
    return exceeded(activity, cause)


def exceeded(activity: Activity, cause: str) -> ApiError:
    message = f"{_SUBJECTS[activity]} {cause}."
    if activity == Activity.RENDERING:
        return ApiError(message, "messages", code="template_limit")
    return ApiError(message, code=f"{activity.name.lower()}_limit")
