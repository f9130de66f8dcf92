"""Under sudo, on a machine with the system service, commands act on that service.

The unit also calls `open_folders`, as root, before each start.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from sdcpd.config.settings import Config, load_config
from sdcpd.errors import UserError
from sdcpd.serve.service_folders import create_folders, link_folders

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
    config = _service_config(flags)
    with contextlib.suppress(OSError):  # A command that needs the folder says what is wrong.
        create_folders(config, HOME)
    os.environ["HF_HOME"] = str(HOME / "huggingface")
    owner = HOME.stat()
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield config
    finally:
        os.seteuid(0)
        os.setegid(0)


def _service_config(flags: Mapping[str, object]) -> Config:
    config = load_config(CONFIG if CONFIG.exists() else None, flags)
    return replace(
        config,
        state_dir=_as_the_service_reads(config.state_dir or "~/state"),
        models_dir=_as_the_service_reads(config.models_dir or "~/models"),
    )


def _as_the_service_reads(folder: str) -> str:
    """Resolves a folder as the service does, which has a home of its own and runs in the root."""
    return str(Path("/", os.path.expanduser(re.sub(r"^~(?=/|$)", str(HOME), folder))))


def open_folders() -> None:
    """Makes the configured folders, and has the service's sandbox leave them writable."""
    try:
        config = _service_config({})
        link_folders(config, HOME)
        create_folders(config, HOME)
    except (OSError, UserError) as error:
        sys.exit(f"The service's folders could not be prepared: {error}")
