"""The entry point of an encoder's process. Its plan is an EncoderPlan.

If it cannot start, or the model's file changes, it gives up and says why.
"""

import gc

from sdcpd.encoder.service import EncoderService
from sdcpd.models.held_file import check_unchanged
from sdcpd.planning.encoder_plan import EncoderPlan
from sdcpd.planning.hardware import keep_to_performance_cores
from sdcpd.processes.in_child import Parent, run_child
from sdcpd.processes.log_format import log_to_stderr


def serve(plan: EncoderPlan, parent: Parent) -> None:
    keep_to_performance_cores(plan.threads)
    log_to_stderr(plan.entry.name, plan.log_level)
    try:
        service = EncoderService(plan)
    finally:
        # A changed file is also the better explanation for a load that failed.
        check_unchanged(plan.file)
    gc.freeze()
    parent.send(str(service.kernels))
    while True:
        replies = service.answer(parent.receive())
        check_unchanged(plan.file)
        parent.send(replies)


if __name__ == "__main__":
    run_child(serve)
