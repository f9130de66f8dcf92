"""The entry point of an image encoder's process. Its plan is an ImageEncoderPlan.

If it cannot start, or the projector's file changes, it gives up and says why.
"""

import gc

from sdcpd.encoder.image_service import ImageService
from sdcpd.models.held_file import check_unchanged
from sdcpd.planning.hardware import keep_to_performance_cores
from sdcpd.planning.image_encoder_plan import ImageEncoderPlan
from sdcpd.processes.in_child import Parent, run_child
from sdcpd.processes.log_format import log_to_stderr


def serve(plan: ImageEncoderPlan, parent: Parent) -> None:
    keep_to_performance_cores(plan.threads)
    log_to_stderr("image encoder", plan.log_level)
    try:
        service = ImageService(plan)
    finally:
        # A changed file is also the better explanation for a load that failed.
        check_unchanged(plan.target)
        check_unchanged(plan.projector.file)
    gc.freeze()
    parent.send(str(service.kernels))
    while True:
        replies = list(map(service.answer, parent.receive()))
        check_unchanged(plan.projector.file)
        parent.send(replies)


if __name__ == "__main__":
    run_child(serve)
