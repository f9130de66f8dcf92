"""Under sudo, on a machine with the system service, commands act on that service."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from sdcpd.config.settings import Config, load_config

HOME = Path("/var/lib/sdcpd")
CONFIG = Path("/etc/sdcpd/sdcpd.toml")
RUNTIME = Path("/run/sdcpd")


@contextlib.contextmanager
def settings(file: Path | None, flags: Mapping[str, object] | None = None) -> Iterator[Config]:
    """Yields the settings that a command should act on: the user's own, or the system service's.

    For the service, the block runs as the service's user, who must be able to read what it writes.
    """
    flags = flags or {}
    names_another_daemon = (
        file
        or flags.get("state_dir")
        or {"SDCPD_STATE_DIR", "SDCPD_MODELS_DIR"} & os.environ.keys()
    )
    if os.geteuid() != 0 or names_another_daemon or not HOME.exists():
        yield load_config(file, flags)
        return
    folders = {"SDCPD_STATE_DIR": str(HOME / "state"), "SDCPD_MODELS_DIR": str(HOME / "models")}
    config = load_config(CONFIG if CONFIG.exists() else None, flags, {**os.environ, **folders})
    os.environ["HF_HOME"] = str(HOME / "huggingface")
    owner = HOME.stat()
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield config
    finally:
        os.seteuid(0)
        os.setegid(0)
