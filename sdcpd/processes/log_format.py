"""The log format that all of sdcpd's processes share."""

import logging
import os
import sys

_SYSLOG_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4}


class _JournalFormatter(logging.Formatter):
    """The journal has its own clock, and reads a line's priority from its start."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_SYSLOG_PRIORITIES.get(record.levelname, 3)}>"
        return "\n".join(prefix + line for line in super().format(record).split("\n"))


def _is_journal() -> bool:
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def log_to_stderr(process: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JournalFormatter(f"{process}: %(message)s")
        if _is_journal()
        else logging.Formatter(f"%(asctime)s %(levelname)s {process}: %(message)s", "%H:%M:%S")
    )
    logging.basicConfig(handlers=[handler])
    logging.getLogger("sdcpd").setLevel(level.upper())
    # Its complaints about a malformed request quote that request, keys and all.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
