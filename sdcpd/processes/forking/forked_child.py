"""A child of a fork server: it answers one call after another, each within the limits."""

import contextlib
import logging
import os
import pickle
import resource
import signal
import socket
import threading
import traceback
from pathlib import Path

import psutil

from sdcpd.api_errors import ApiError
from sdcpd.processes.forking import limits
from sdcpd.processes.forking.limits import Activity, doing
from sdcpd.processes.forking.wire import CallFailed, NeedsWarmUp, Reply
from sdcpd.processes.framing import read_frame
from sdcpd.processes.in_child import processor_time_limit
from sdcpd.processes.large_frames import Pickled
from sdcpd.processes.watching import private_bytes

# An idle child is outside the account of memory, so one that has grown by more is ended.
MAX_GROWTH_BYTES = 16 << 20
MAX_LOG_LINES = 20


def serve_calls(service: object, connection: socket.socket) -> None:
    """Answers calls with the methods of `service`, until the connection closes."""
    # Only a new thread's stack has a size that we choose.
    threading.stack_size(limits.STACK_BYTES)
    thread = threading.Thread(target=_answer_calls, args=(service, connection))
    thread.start()
    thread.join()


class _LogLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[str, int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.lines) < MAX_LOG_LINES:
            self.lines.append((record.name, record.levelno, record.getMessage()))


def _answer_calls(service: object, connection: socket.socket) -> None:
    log = _LogLines()
    logging.basicConfig(handlers=[log], level=logging.INFO, force=True)
    at_first = private_bytes(os.getpid())
    _confine(psutil.Process().memory_info().vms + limits.MEMORY_LIMIT_BYTES)
    while True:
        try:
            call = read_frame(connection)
        except EOFError:
            return
        most_bytes = len(call) + limits.MAX_RESULT_BYTES
        with processor_time_limit(limits.TIME_LIMIT_S):
            reply = _answer(service, call)
        reply.log_lines = log.lines
        log.lines = []
        reply.is_last = private_bytes(os.getpid()) > at_first + MAX_GROWTH_BYTES
        pickled = Pickled(reply)
        if pickled.num_bytes > most_bytes:
            cause = f"gave more than {limits.MAX_RESULT_BYTES >> 20} MiB"
            error = limits.exceeded(Activity.PREPARING, cause)
            pickled = Pickled(Reply(error=error, is_last=True))
        for piece in pickled.frame():
            connection.sendall(piece)


def _answer(service: object, call: bytearray) -> Reply:
    try:
        with doing(Activity.PREPARING):
            method, arguments = pickle.loads(call)
            call.clear()  # it may be hundreds of megabytes
            return Reply(getattr(service, method)(*arguments))
    except (ApiError, NeedsWarmUp) as error:
        return Reply(error=error)
    except RecursionError:
        return Reply(error=limits.explain_death(Activity.PREPARING, -signal.SIGSEGV))
    except Exception as error:
        # Without the exception's message, which may quote the request.
        frames = "".join(traceback.format_tb(error.__traceback__))
        return Reply(error=CallFailed(f"{type(error).__name__} in a child process:\n{frames}"))
    except BaseException:  # a panic in Rust, after which its state is not to be trusted
        return Reply(error=limits.exceeded(Activity.COMPILING, "crashed"), is_last=True)


def _confine(address_space: int) -> None:
    # A core dump would hold the request, and so may the last words of native code.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        # `serve` reads the fork server's output to its end, which a child must not put off.
        os.dup2(nowhere.fileno(), 1)
    # macOS refuses this limit, and so does a system whose own is lower.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (address_space, address_space))
    # If the machine runs out of memory first, Linux should end this process and not a worker.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
