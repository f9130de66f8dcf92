"""The log format that all of sdcpd's processes share."""

import logging


def log_to_stderr(process: str, level: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {process}: %(message)s", datefmt="%H:%M:%S"
    )
    logging.getLogger("sdcpd").setLevel(level.upper())
