"""A network between a client and a daemon, on which a stream of events can be held up or cut."""

import contextlib
import math
import socket
import threading

DELTA = b"event: response.output_text.delta"


class FaultyLink:
    """Passes connections from `url` on to the daemon.

    A connection that would bring more than `max_deltas` of text in all falls silent for good, in
    the middle of an event and without closing, as one does whose laptop has slept.
    """

    def __init__(self, daemon):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = ("127.0.0.1", daemon.port)
        self._sockets = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_up = True
        self.num_deltas, self.max_deltas = 0, math.inf

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    def cut(self):
        """Closes every connection, and each new one until `mend`."""
        self.is_up = False
        while self._sockets:
            _close(self._sockets.pop())

    def mend(self):
        self.is_up, self.max_deltas = True, math.inf

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._join(self._listener.accept()[0])

    def _join(self, client):
        server = socket.socket()
        self._sockets += [client, server]
        if not self.is_up or server.connect_ex(self._target):
            _close(client, server)
            return
        for ends in ((client, server), (server, client)):
            threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                first, *events = data.split(DELTA)
                sink.sendall(first)
                for event in events:
                    if self.num_deltas >= self.max_deltas:
                        sink.sendall(DELTA + event[:40])
                        return
                    sink.sendall(DELTA + event)
                    self.num_deltas += 1
        _close(source, sink)


def _close(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
