"""Keeps an encoder's worker running, and feeds it the calls that wait in its queue."""

import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Generic, NoReturn

from sdcpd.api.answers.encoder_queue import Call, CallQueue, Reply
from sdcpd.models.identity import ModelFile
from sdcpd.planning.encoder_plan import EncoderPlan
from sdcpd.planning.worker_plan import PASS_LIMIT_S
from sdcpd.processes.child import Child, Launch
from sdcpd.processes.encoder_wire import EncoderCall, EncoderReply
from sdcpd.processes.supervisor import Supervisor
from sdcpd.processes.watching import FROZEN_LOAD_S, FROZEN_S, Hang

# A slice is one long input at most, but unlike a prompt that cannot be computed in chunks.
SLICE_LIMIT_S = 2 * PASS_LIMIT_S


class QueueSupervisor(Supervisor, Generic[Call, Reply]):
    """Supervises a worker that answers calls, and has the queue find out which has killed one."""

    def __init__(self, name: str, queue: CallQueue[Call, Reply]) -> None:
        super().__init__(name)
        # As the last process to start named them.
        self.kernels: str | None = None
        self._queue = queue

    async def _attend(self, child: Child) -> NoReturn:
        with child.watched(FROZEN_LOAD_S):
            self.kernels = await child.receive()
        self._note_ready()
        while True:
            await self._queue.wait()
            await self._exchange(child)

    async def _exchange(self, child: Child) -> None:
        with child.watched(FROZEN_S, self._call_limit_s()):
            self._queue.deliver(await child.ask(self._queue.take()))

    def _call_limit_s(self) -> float:
        return SLICE_LIMIT_S

    def _is_failed_start(self, exit_code: int | None) -> bool:
        # No other instance can take over, so a crash while loading counts too.
        return True

    def _clear_up(self, child: Child, reason: str) -> bool:
        if child.gave_up or self._is_stopping:
            self._queue.put_back()
            return False
        return self._queue.worker_died(reason, child.hang == Hang.OVERDUE)


class EncoderSupervisor(QueueSupervisor[EncoderCall, EncoderReply]):
    """Supervises the worker of a model that embeds or reranks."""

    def __init__(
        self,
        plan: EncoderPlan,
        queue: CallQueue[EncoderCall, EncoderReply],
        current_file: Callable[[], Awaitable[ModelFile]],
    ) -> None:
        """`current_file` says where the model lies now, or raises FileChanged."""
        super().__init__(f"worker for {plan.entry.name}", queue)
        self.plan = plan
        self._current_file = current_file

    async def _launch(self) -> Launch:
        return replace(self.plan, file=await self._current_file()).launch()

    def _use_less_gpu(self) -> str | None:
        if not (self.plan.gpu_layers and self.plan.entry.gpu_layers == "auto"):
            return None
        self.plan = replace(self.plan, gpu_layers=0)
        return f"{self.plan.file.name} runs on the CPU"

    def _clear_up(self, child: Child, reason: str) -> bool:
        if child.exit_code != -signal.SIGPROF or self._is_stopping:
            return super()._clear_up(child, reason)
        reason = f"tokenising took more than {self.plan.tokenising_limit_s:g} s of processor time"
        return self._queue.worker_died(reason, is_conclusive=True)
