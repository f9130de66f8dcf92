"""One embedding or reranking model being served, by a single worker outside SDCP."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from sdcpd.config.settings import ModelEntry
from sdcpd.errors import UserError
from sdcpd.models.identity import ModelFile
from sdcpd.planning.hardware import private_bytes
from sdcpd.planning.layout import layers_on_gpu
from sdcpd.serve.encoders.supervisor import EncoderProcess, default_context, needed_bytes
from sdcpd.serve.hosting.deployment import FaultCounts
from sdcpd.sizes import show_size


@dataclass(frozen=True)
class EncoderPlan:
    entry: ModelEntry
    file: ModelFile
    context: int
    gpu_layers: int
    needed_bytes: int
    # These models are small, and a retrieval script needs one beside its chat model.
    needs_gpu_alone = False

    @property
    def gpu_bytes(self) -> int:
        return self.file.file_bytes if self.gpu_layers else 0

    @property
    def total_bytes(self) -> int:
        return self.needed_bytes + self.gpu_bytes


def plan_encoder(entry: ModelEntry, file: ModelFile, memory_bytes: int) -> EncoderPlan:
    """Raises UserError if the model cannot fit."""
    context = min(entry.context, file.trained_context) or default_context(file)
    needed = needed_bytes(file, context)
    if needed > memory_bytes:
        raise UserError(
            f"{file.name} needs {show_size(needed)} with a context of {context}, but "
            f"{show_size(memory_bytes)} is free. Choose a smaller model or context."
        )
    return EncoderPlan(entry, file, context, layers_on_gpu(entry.gpu_layers, "gpu_layers"), needed)


class EncoderDeployment:
    """Gives an EncoderProcess the face that the ModelLoader knows from a chat model's."""

    def __init__(self, plan: EncoderPlan, encoder: EncoderProcess) -> None:
        self.plan = plan
        self.entry = plan.entry
        self.encoder = encoder
        # It stays so over a restart of the worker, for which requests wait.
        self.is_ready = False

    @property
    def faults(self) -> FaultCounts:
        return FaultCounts(restarts=Counter(encoder=self.encoder.num_restarts))

    def private_bytes(self) -> int:
        return private_bytes(self.encoder.pid) if self.encoder.pid else 0

    async def run(self, on_ready: Callable[[], None]) -> None:
        def note_ready() -> None:
            self.is_ready = True
            on_ready()

        await self.encoder.run(note_ready)

    async def stop(self, limit_s: float = 0) -> None:
        """It has no KV to save, and so needs no time."""
        self.is_ready = False
        await self.encoder.stop()
