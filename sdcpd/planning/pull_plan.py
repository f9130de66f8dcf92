"""What the process of a pull needs to know."""

from dataclasses import dataclass
from pathlib import Path

from sdcpd.models.spec import Spec
from sdcpd.processes.child import Launch


@dataclass(frozen=True)
class PullPlan:
    """One model to pull. The process sends any progress that is asked for, and at last None."""

    spec: Spec
    models_path: Path
    # Whether a chat model from the hub brings the general drafter with it.
    with_drafter: bool
    sends_progress: bool

    def launch(self) -> Launch:
        return Launch("sdcpd.puller.main", self)
