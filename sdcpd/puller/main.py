"""The entry point of a pull that `serve` has started. Its plan is a PullPlan.

If the plan asks for them, it sends each step of progress as a message. Otherwise it shows them on
standard error, which it shares with its parent.
"""

from sdcpd.models.progress import LISTENER
from sdcpd.models.store import ModelStore
from sdcpd.planning.pull_plan import PullPlan
from sdcpd.processes.in_child import Parent, run_child
from sdcpd.puller.pull import pull


def _work(plan: PullPlan, parent: Parent) -> None:
    parent.keep_listening()
    if plan.sends_progress:
        LISTENER.set(parent.send)
    pull(ModelStore(plan.models_path), plan.spec, plan.with_drafter)
    parent.send(None)


if __name__ == "__main__":
    run_child(_work)
