"""An image encoder's worker in which one size of picture does what a bug in native code would."""

import os
import resource

from sdcpd.encoder.image_main import serve
from sdcpd.engine.projector import Projector
from sdcpd.processes.in_child import run_child

FATAL_WIDTH = 66
open_image = Projector.open


def open_or_fail(self, pixels):
    if pixels.width == FATAL_WIDTH:
        os.abort()
    return open_image(self, pixels)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    Projector.open = open_or_fail
    run_child(serve)
