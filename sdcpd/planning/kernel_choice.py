"""Settles what `kernels = "auto"` means where ours are not known to be quicker than llama.cpp's.

The two round differently, so a change of mind would change the text. The choice is therefore made
before any worker starts, handed to each as its setting, and kept in a file for later starts.
"""

import logging
import platform
from collections.abc import Callable, Collection
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from sdcpd.config.settings import SLOWER, Config
from sdcpd.errors import UserError
from sdcpd.planning.hardware import default_threads, kinds_of_core
from sdcpd.planning.kernel_trial import Timings, Trial
from sdcpd.planning.probing import ask_probe
from sdcpd.private_files import write_private

log = logging.getLogger(__name__)

# Nobody has timed these on a real processor.
UNPROVEN_VARIANTS = ("neon",) if platform.machine() in ("aarch64", "arm64") else ()
# Longer than another process's whole trial.
LOCK_LIMIT_S = 85


class KernelChoice:
    """Chooses between our kernels and llama.cpp's, by timings that it takes once and keeps."""

    def __init__(
        self,
        config: Config,
        unproven: Collection[str] = UNPROVEN_VARIANTS,
        time_both: Callable[[str, int], Timings] | None = None,
    ) -> None:
        self._config = config
        self._time_both = time_both or Trial().time_both
        self._digest: bytes
        # A start waits for no probe where there can be no question.
        best, self._digest = (
            ask_probe("probe.kernel_timing:best_kernels") if unproven else ("", b"")
        )
        # The variant of ours that must prove itself here, if any must.
        self.variant: str | None = best if best in unproven else None

    @cached_property
    def path(self) -> Path:
        """The file that keeps this machine's timings.

        It lies with the models, since a daemon that serves one command has no lasting state folder.
        Its name leaves out the thread count, on which the text must not depend.
        """
        machine = sha256(self._digest + kinds_of_core().encode()).hexdigest()
        return self._config.models_path / "kernel-timings.v1" / f"{machine[:16]}.json"

    def remembered(self) -> Timings | None:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=Timings)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("%s is unusable, so the choice of kernels may change: %s", self.path, error)
            return None

    def timings(self) -> Timings:
        """Returns the timings that were kept, or else takes new ones. Raises UserError."""
        if self.variant is None:
            raise UserError("there is no choice to make on this machine")
        if timings := self.remembered():
            return timings
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # Two trials at once would spoil each other, and might disagree.
            with FileLock(self.path.with_suffix(".lock"), timeout=LOCK_LIMIT_S):
                return self.remembered() or self._measure(self.variant)
        except OSError as error:
            raise UserError(str(error)) from None

    def _measure(self, variant: str) -> Timings:
        log.info("Timing our kernels and llama.cpp's, once for this machine and this build")
        timings = self._time_both(variant, self._config.threads or default_threads())
        if not (timings.ours or timings.theirs):
            raise UserError("neither finished its run")
        write_private(self.path, msgspec.json.encode(timings))
        return timings

    def settled(self) -> Config:
        """Returns the configuration with the choice made, for workers to be started from."""
        if self._config.kernels != "auto" or self.variant is None:
            return self._config
        try:
            favour_ours = self.timings().favour_ours
        except UserError as error:
            # A result that was not kept is not used, since the next start might get another.
            log.warning("Using our kernels without having timed them: %s", error)
            return self._config
        return replace(self._config, kernels=self.variant if favour_ours else SLOWER)
