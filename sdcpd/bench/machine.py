"""Says on what a measurement was taken: the processor, and how much of its time the host took."""

import platform
from dataclasses import dataclass

import psutil

from sdcpd.planning.hardware import CPU_INFO

# A virtual machine may give only a name such as "AMD EPYC", so these tell the designs apart.
DESIGN_FIELDS = {
    "cpu family": "family",
    "model": "model",
    "CPU implementer": "implementer",
    "CPU part": "part",
}
# Linux counts these in the user's time as well.
COUNTED_TWICE = ("guest", "guest_nice")


@dataclass(frozen=True)
class Machine:
    processor: str
    # Of all cores' time during the run. None where the system does not count it.
    stolen_share: float | None

    def __str__(self) -> str:
        if self.stolen_share is None:
            return f"{self.processor}; stolen time is not counted here"
        return f"{self.processor}; {self.stolen_share:.1%} of the time was stolen"


class MachineWatch:
    """Counts from its creation the time in which a hypervisor ran others on this one's cores."""

    def __init__(self) -> None:
        self._before = psutil.cpu_times()._asdict()

    def so_far(self) -> Machine:
        now = psutil.cpu_times()._asdict()
        spent = {name: now[name] - self._before[name] for name in now if name not in COUNTED_TWICE}
        total = sum(spent.values())
        share = spent["steal"] / total if "steal" in spent and total else None
        return Machine(processor_name(), share)


def processor_name() -> str:
    try:
        first_processor = CPU_INFO.read_text().partition("\n\n")[0]
    except OSError:
        first_processor = ""
    lines = (line.partition(":") for line in first_processor.splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    name = fields.get("model name") or platform.processor() or platform.machine()
    design = [f"{label} {fields[key]}" for key, label in DESIGN_FIELDS.items() if key in fields]
    return f"{name} ({', '.join(design)})" if design else name
