"""An encoder's worker in which certain texts do what a bug in native code would."""

import os
import resource

from sdcpd.encoder.main import serve
from sdcpd.engine.text.encoder_inputs import EncoderInputs
from sdcpd.processes.in_child import run_child

tokenise = EncoderInputs.text


def tokenise_or_fail(self, text, limit):
    if text == "crash":
        os.abort()
    while text == "spin":
        pass
    return tokenise(self, text, limit)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    EncoderInputs.text = tokenise_or_fail
    run_child(serve)
