"""A model's chat template. It is code from a stranger, so it runs sandboxed and bounded."""

import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from sdcpd.api.errors import ApiError
from sdcpd.api.request import Json

TIME_LIMIT_S = 5.0


class ChatTemplate:
    """A missing or broken template fails chat requests only; completions still work."""

    def __init__(self, source: str | None, bos: str, eos: str) -> None:
        self.knows_reasoning = any(mark in (source or "") for mark in ("<think>", "</think>"))
        self._source = source
        self._defaults = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}
        self._lock = threading.Lock()
        self._process = self._start() if source else None

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sdcpd.api.template_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the daemon
        )
        _send(process, [self._source, TIME_LIMIT_S])
        return process

    def render(self, turns: Sequence[Json], /, **arguments: Any) -> str:
        """Blocks; safe for several threads."""
        with self._lock:
            if self._process is None:
                raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
            if self._process.poll() is not None:
                _end(self._process)
                self._process = self._start()
            process = self._process
            _send(process, {**self._defaults, **arguments, "messages": turns})
            line = process.stdout.readline() if process.stdout else b""
            if not line.endswith(b"\n"):
                process.wait()
                message = f"The model's chat template ran for more than {TIME_LIMIT_S:g} seconds."
                raise ApiError(message, "messages", code="template_limit")
        text, failure = json.loads(line)
        if text is None:
            raise ApiError(f"The model's chat template failed: {failure}", "messages")
        # A template's own escapes can spell half a character, which no tokenizer takes.
        return str(text).encode(errors="replace").decode()

    def close(self) -> None:
        if self._process:
            self._process.kill()  # ends any rendering, which holds the lock
        with self._lock:
            if self._process:
                _end(self._process)
            self._process = None


def _send(process: subprocess.Popen[bytes], value: object) -> None:
    with contextlib.suppress(BrokenPipeError):  # the reading that follows will tell
        if process.stdin:
            process.stdin.write(json.dumps(value).encode() + b"\n")
            process.stdin.flush()


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
