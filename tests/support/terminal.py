"""Runs a program on a pseudo-terminal, and types to it as a person would."""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios

import psutil

from tests.support.daemon import wait_for

WAIT_S = 120
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[\r\a]")


def _hear_ctrl_c():
    # Only its controlling terminal turns Ctrl-C into a signal.
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # Tests that a script starts in the background inherit its wish to ignore that signal.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Terminal:
    """`prompt` is a pattern for the end of the screen while the program waits for a line."""

    def __init__(self, command, prompt, env=None):
        self._prompt = re.compile(rf"(?:{prompt})\Z")
        self._keyboard, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 50, 2000, 0, 0))
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=device,
            stdout=device,
            stderr=device,
            env=(env or os.environ) | {"TERM": "xterm", "INPUTRC": os.devnull},
            start_new_session=True,
            preexec_fn=_hear_ctrl_c,
        )
        os.close(device)

    def __enter__(self):
        self.greeting = self.read_until(self._prompt)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    def fileno(self):
        """Lets `select` wait for something on the screen."""
        return self._keyboard

    def hang_up(self):
        """Closes the terminal's window."""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), self._keyboard)

    def read_until(self, pattern):
        data, text = b"", ""
        while not re.search(pattern, text):
            assert select.select([self._keyboard], [], [], WAIT_S)[0], text
            piece = b""
            with contextlib.suppress(OSError):  # Linux reports the program's end so.
                piece = os.read(self._keyboard, 1 << 16)
            assert piece, text
            data += piece
            text = _ESCAPES.sub("", data.decode(errors="replace"))
        return text

    def press(self, keys):
        os.write(self._keyboard, keys if isinstance(keys, bytes) else keys.encode())

    def interrupt(self):
        """Presses Ctrl-C once the program waits. Python can overlook one that comes just before."""
        wait_for(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING)
        self.press("\x03")
        return self.read_until(rf"\n(?s:.*){self._prompt.pattern}")

    def enter(self, line):
        """Types a line, and returns the lines that appear between its echo and the next prompt."""
        self.press(line)
        self.press("\r")
        return self.read_until(rf"\n(?s:.*){self._prompt.pattern}").split("\n")[1:-1]
