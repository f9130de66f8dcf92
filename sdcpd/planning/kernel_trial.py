"""Times the passes of a generated model on our kernels and on llama.cpp's.

It is a whole model because llama.cpp reaches its own speed only on weights that it has loaded and
repacked. Each run is a process, since attaching our kernels cannot be undone.
"""

import logging
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from sdcpd.errors import UserError
from sdcpd.planning.probing import ask_probe

log = logging.getLogger(__name__)

# Decoding, verifying a draft, and reading a prompt.
PASS_ROWS = (1, 4, 64)

Milliseconds = Annotated[float, msgspec.Meta(gt=0)]
# The quickest pass seen for each of PASS_ROWS.
PassTimes = tuple[Milliseconds, Milliseconds, Milliseconds]


class Timings(msgspec.Struct, frozen=True):
    """A trial's result. None stands for kernels that crashed, failed their check or timed out."""

    ours: PassTimes | None
    theirs: PassTimes | None

    @property
    def favour_ours(self) -> bool:
        """Whether ours are quicker, by the geometric mean so that each size counts alike."""
        if self.ours is None or self.theirs is None:
            return self.theirs is None
        return math.prod(self.ours) <= math.prod(self.theirs)


@dataclass(frozen=True)
class Trial:
    """The sizes of a trial. They make 85 MB of weights, more than a small machine's caches hold."""

    hidden: int = 2048
    layers: int = 4
    rounds: int = 2
    # All the runs together must fit in the 90 s that systemd gives a start.
    run_limit_s: float = 18

    def time_both(self, variant: str, threads: int) -> Timings:
        """Times our variant and llama.cpp's in turns, so that a passing load does not decide."""
        quickest: dict[str, PassTimes] = {}
        with tempfile.TemporaryDirectory(prefix="sdcpd-timing-") as folder:
            model = Path(folder, "model.gguf")
            ask_probe("probe.kernel_timing:write_model", model, self.hidden, self.layers)
            for setting in self.rounds * (variant, "off"):
                run = ("probe.kernel_timing:time_passes", model, setting, threads)
                try:
                    times = ask_probe(*run, limit_s=self.run_limit_s)
                except UserError as error:
                    log.warning("Timing kernels = %s failed. %s", setting, error)
                    continue
                decoding, verifying, reading = map(min, times, quickest.get(setting, times))
                quickest[setting] = decoding, verifying, reading
        return Timings(quickest.get(variant), quickest.get("off"))
