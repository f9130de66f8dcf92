"""The process that builds a service once, and forks the children that run its methods.

Children share its memory and start in milliseconds, so ending one is cheap. It never sees a
request itself. Its plan is the service's name and arguments, and it sends None once it is ready.

Each child has a lifeline, a socket between this process and `serve`. When `serve` closes that, or
dies, the child is killed.
"""

import contextlib
import gc
import mmap
import os
import pkgutil
import select
import signal
import socket
import sys
from dataclasses import dataclass
from typing import Any

from sdcpd.processes.forking import limits
from sdcpd.processes.forking.forked_child import serve_calls
from sdcpd.processes.forking.wire import BIRTH, DEATH, ORDER
from sdcpd.processes.in_child import Parent, die_with_parent, run_child


@dataclass(frozen=True)
class _Forked:
    pid: int
    lifeline: socket.socket
    activity: mmap.mmap


class _ForkServer:
    """Forks a child for each order, and collects it. Having one thread makes forking safe."""

    def __init__(self, service: Any, control: socket.socket) -> None:
        self._service = service
        self._control = control
        self._children: dict[socket.socket, _Forked] = {}

    def run(self) -> None:
        """Takes orders until `serve` closes its socket."""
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
                die_with_parent()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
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


def _serve(plan: tuple[str, tuple[object, ...]], parent: Parent) -> None:
    name, arguments = plan
    service = pkgutil.resolve_name(name)(*arguments)
    parent.send(None)
    # The signal goes to the children too. Leaving by way of `run` collects them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(SystemExit, ConnectionError):
        _ForkServer(service, parent.connection).run()


if __name__ == "__main__":
    run_child(_serve)
