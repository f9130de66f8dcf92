"""Everything that an image encoder's process needs to know."""

from msgspec import Struct

from sdcpd.config.settings import Config
from sdcpd.config.tuning import Tuning
from sdcpd.models.identity import ModelFile
from sdcpd.planning.hardware import default_threads
from sdcpd.planning.projector_placement import ProjectorPlacement
from sdcpd.processes.child import Launch
from sdcpd.processes.environment import worker_environment


class ImageEncoderPlan(Struct, frozen=True, kw_only=True):
    # The name under which the chat model is served, and its file, of which no weights are loaded.
    name: str
    target: ModelFile
    projector: ProjectorPlacement
    threads: int
    kernels: str
    tuning: Tuning
    fixed_threads: bool
    log_level: str
    # The descriptor of the CoreShare, which the worker inherits.
    core_share: int

    def launch(self) -> Launch:
        environment = worker_environment(self.projector.uses_gpu)
        # mtmd makes Pixtral's line breaks from memory that it never wrote, times zero, and an
        # earlier picture's white pixels read as NaN. With this, glibc zeroes what it hands out.
        environment["MALLOC_PERTURB_"] = "255"
        return Launch("sdcpd.encoder.image_main", self, (self.core_share,), environment)


def plan_image_encoder(
    config: Config, name: str, target: ModelFile, projector: ProjectorPlacement, core_share: int
) -> ImageEncoderPlan:
    return ImageEncoderPlan(
        name=name,
        target=target,
        projector=projector,
        threads=config.threads or default_threads(),
        kernels=config.kernels,
        tuning=config.kernel_tuning,
        fixed_threads=config.fixed_threads,
        log_level=config.log_level,
        core_share=core_share,
    )
