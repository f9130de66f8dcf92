"""Keeps a chat model's image encoder running. No failure of it ever stops that model's text."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from sdcpd.api.answers.encoder_queue import CallQueue
from sdcpd.api.answers.image_encoder_client import ImageEncoderClient
from sdcpd.errors import TransientError, UserError
from sdcpd.models.identity import ModelFile
from sdcpd.models.projector import ProjectorFile
from sdcpd.planning.image_encoder_plan import ImageEncoderPlan
from sdcpd.processes.child import Child, Launch
from sdcpd.processes.core_share import CoreShare
from sdcpd.processes.image_encoder_wire import ImageCall, ImageReply
from sdcpd.serve.encoders.supervisor import QueueSupervisor

# While a tile is being encoded, this often it looks whether the model has answers running.
STREAM_CHECK_S = 0.02
# A phone's photo is one tile of 16,384 patches to Qwen, which takes a small processor many minutes.
TILE_LIMIT_S = 1500

log = logging.getLogger(__name__)


class ImageEncoderSupervisor(QueueSupervisor[ImageCall, ImageReply]):
    def __init__(
        self,
        plan: ImageEncoderPlan,
        current_target: Callable[[], Awaitable[ModelFile]],
        current_projector: Callable[[], Awaitable[ProjectorFile]],
        cores: CoreShare,
        has_streams: Callable[[], bool],
    ) -> None:
        """The two functions say where the files lie now, or raise FileChanged."""
        super().__init__(f"image encoder of {plan.name}", CallQueue())
        self.plan = plan
        self.client = ImageEncoderClient(plan.name, self._queue)
        # The reason why an image would wait in vain for the worker, if there is one.
        self.problem: str | None = None
        self._current_target = current_target
        self._current_projector = current_projector
        self._cores = cores
        self._has_streams = has_streams

    async def serve(self) -> None:
        """Runs the worker until `stop`. If it cannot start, images get a 503 with the cause."""
        try:
            await self.run(self._note_problem)
        except UserError as error:
            log.error("%s takes no images. %s", self.plan.name, error)
            self._note_problem(str(error))
        finally:
            self._queue.set_problem(self.problem or f"{self.plan.name} is not running.")

    def _call_limit_s(self) -> float:
        return TILE_LIMIT_S

    def _note_problem(self, problem: str | None) -> None:
        self.problem = problem
        self._queue.set_problem(problem)

    async def _launch(self) -> Launch:
        projector = replace(self.plan.projector, file=await self._current_projector())
        return replace(self.plan, target=await self._current_target(), projector=projector).launch()

    def _give_up_starting(self, failure: UserError) -> None:
        # Nobody waits for this start, so it goes on for as long as the cause may pass.
        if not isinstance(failure, TransientError):
            raise failure

    def _use_less_gpu(self) -> str | None:
        if not self.plan.projector.uses_gpu:
            return None
        self.plan = replace(self.plan, projector=replace(self.plan.projector, uses_gpu=False))
        return f"{self.plan.projector.file.name} runs on the CPU"

    async def _exchange(self, child: Child) -> None:
        """Counts the encoder as a busy model of its own whenever its model has answers running."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            self._cores.set_extra_work(self, self._has_streams())
            timer = loop.call_later(STREAM_CHECK_S, look)

        look()
        try:
            await super()._exchange(child)
        finally:
            timer.cancel()
            self._cores.set_extra_work(self, False)
