"""The entry point of a pull that `serve` has started.

It sends each step of progress as a message if the plan asks for that, and otherwise shows them on
its parent's standard error. At the end it sends None.
"""

from pathlib import Path

from sdcpd.models.progress import LISTENER
from sdcpd.models.spec import Spec
from sdcpd.models.store import ModelStore
from sdcpd.processes.in_child import Parent, run_child
from sdcpd.puller.pull import pull


def _work(plan: tuple[Spec, Path, bool, str | None, bool], parent: Parent) -> None:
    spec, models_path, with_drafter, spelling, sends_progress = plan
    parent.keep_listening()
    if sends_progress:
        LISTENER.set(parent.send)
    pull(ModelStore(models_path), spec, with_drafter, spelling)
    parent.send(None)


if __name__ == "__main__":
    run_child(_work)
