"""The process that builds a service once, and forks the children that run its methods.

Children share its memory and start in milliseconds, so ending one is cheap. It never sees a
request itself. Its input gives the service's name and arguments, and it answers with one line:
an empty one when it is ready, or else the reason why it cannot start.

Each child has a lifeline, a socket between this process and `serve`. When `serve` closes that, or
dies, the child is killed.
"""

import contextlib
import gc
import mmap
import os
import pickle
import pkgutil
import select
import signal
import socket
import sys
from dataclasses import dataclass
from typing import Any

from sdcpd.errors import UserError
from sdcpd.processes.forking import limits
from sdcpd.processes.forking.forked_child import serve_calls
from sdcpd.processes.forking.wire import BIRTH, DEATH, ORDER


@dataclass(frozen=True)
class _Forked:
    pid: int
    lifeline: socket.socket
    activity: mmap.mmap


class _ForkServer:
    """It has one thread, which is what makes forking safe."""

    def __init__(self, service: Any, control: socket.socket) -> None:
        self._service = service
        self._control = control
        self._children: dict[socket.socket, _Forked] = {}

    def run(self) -> None:
        """Until the control socket closes."""
        try:
            while True:
                ready, _, _ = select.select([*self._children, self._control], [], [])
                if ready[0] is not self._control:
                    self._end(self._children.pop(ready[0]))
                    continue
                order, descriptors, _, _ = socket.recv_fds(self._control, ORDER.size, 2)
                if not order:
                    return
                (warm_ups,) = ORDER.unpack(order)
                if warm_ups:
                    self._service.warm_up(warm_ups)
                self._fork(*(socket.socket(fileno=descriptor) for descriptor in descriptors))
        finally:
            for child in self._children.values():
                self._end(child)

    def _fork(self, connection: socket.socket, lifeline: socket.socket) -> None:
        activity = mmap.mmap(-1, 1)
        gc.freeze()  # or a child's first collection would copy every page that holds an object
        pid = os.fork()
        if pid == 0:
            try:
                for inherited in (self._control, lifeline, *self._children):
                    inherited.close()
                limits.record_activity_in(activity)
                serve_calls(self._service, connection)
            finally:
                os._exit(1)
        connection.close()
        self._children[lifeline] = _Forked(pid, lifeline, activity)
        with contextlib.suppress(ConnectionError):
            lifeline.sendall(BIRTH.pack(pid))

    def _end(self, child: _Forked) -> None:
        # A child that has died already keeps its id and its exit code until it is waited for.
        os.kill(child.pid, signal.SIGKILL)
        _, status = os.waitpid(child.pid, 0)
        with child.lifeline, child.activity, contextlib.suppress(ConnectionError):
            child.lifeline.sendall(DEATH.pack(os.waitstatus_to_exitcode(status), child.activity[0]))


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    # Either means that `serve` has gone.
    with contextlib.suppress(EOFError, BrokenPipeError):
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            service = pkgutil.resolve_name(name)(*arguments)
        except UserError as error:
            os.write(1, " ".join(str(error).split()).encode(errors="replace") + b"\n")
            return
        os.write(1, b"\n")
        _ForkServer(service, control).run()


if __name__ == "__main__":
    main()
    # Taking a large vocabulary apart would only make `serve` wait.
    os._exit(0)
