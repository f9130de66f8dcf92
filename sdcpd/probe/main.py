"""The entry point of a probe. Its plan is one question, to which it sends the answer."""

from collections.abc import Callable

from sdcpd.engine import library
from sdcpd.engine.devices import list_devices
from sdcpd.engine.kernels.native import Kernels, supported_variants
from sdcpd.planning.probing import Build, Device
from sdcpd.probe.kernel_timing import time_passes
from sdcpd.processes.in_child import Parent, run_child


def describe_build() -> Build:
    best = next(iter(supported_variants()), None)
    ours = Kernels(best).digest if best else b""
    return Build(library.has_gpu(), best, ours + library.build_description())


_QUESTIONS: dict[str, Callable[..., object]] = {
    "build": describe_build,
    "devices": lambda: [Device(*each) for each in list_devices()],
    "pass_times": time_passes,
}


def _answer(plan: tuple[str, tuple[object, ...]], parent: Parent) -> None:
    question, arguments = plan
    parent.send(_QUESTIONS[question](*arguments))


if __name__ == "__main__":
    run_child(_answer)
