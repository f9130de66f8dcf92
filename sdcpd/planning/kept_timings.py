"""Keeps the timings that were taken on a machine, and takes more while they are due."""

import logging
import os
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from filelock import FileLock

from sdcpd.errors import UserError
from sdcpd.private_files import write_private

log = logging.getLogger(__name__)

Timing = TypeVar("Timing")
MAX_KEPT = 6


class CannotKeep(UserError):
    """The timings' file cannot be written, as in a store that is read-only."""


class KeptTimings(Generic[Timing]):
    """The latest timings of one kind, oldest first, for all that `identity` names.

    Their file lies with the models, since a daemon that serves one command has no lasting state
    folder. Choices are made from several, so that no noisy moment decides for good. Another
    process's trial is awaited for at most `wait_s`.
    """

    def __init__(
        self, models_path: Path, kind: type[Timing], identity: bytes, wait_s: float
    ) -> None:
        name = sha256(kind.__name__.encode() + identity).hexdigest()[:16]
        self.path = models_path / "kernel-timings.v1" / f"{name}.json"
        self._kind = kind
        self._wait_s = wait_s

    def read(self) -> list[Timing]:
        try:
            kept = msgspec.json.decode(self.path.read_bytes(), type=list[msgspec.Raw])
            return [msgspec.json.decode(each, type=self._kind) for each in kept]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (OSError, ValueError) as error:
            log.warning("%s is unusable, so the choice of kernels may change: %s", self.path, error)
            return []

    def updated(
        self, are_enough: Callable[[list[Timing]], bool], take: Callable[[], Sequence[Timing]]
    ) -> list[Timing]:
        """Returns the timings, after taking more unless they `are_enough`. Raises UserError.

        Nothing is kept of a `take` that fails, so a time-out decides nothing.
        """
        if are_enough(kept := self.read()):
            return kept
        try:
            # What root made in the service's folder would be closed to the service.
            folder = next(parent for parent in self.path.parents if parent.exists())
            if os.geteuid() == 0 and folder.stat().st_uid != 0:
                raise CannotKeep(f"{folder} belongs to another user")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Two trials at once would spoil each other, whatever their kinds.
            with FileLock(self.path.with_name("lock"), timeout=self._wait_s):
                if not are_enough(kept := self.read()):
                    kept = [*kept, *take()][-MAX_KEPT:]
                    write_private(self.path, msgspec.json.encode(kept), is_lasting=False)
                return kept
        except OSError as error:
            raise CannotKeep(str(error)) from None
