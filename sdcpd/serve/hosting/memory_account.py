"""Decides whether one more model fits beside those that are loaded, and if not, which one goes."""

from collections.abc import Callable, Collection

from sdcpd.planning.layout import DEFAULT_MEMORY_SHARE
from sdcpd.serve.hosting.deployer import AnyPlan
from sdcpd.serve.hosting.resident import Resident


def held_gpu_bytes(residents: Collection[Resident]) -> int:
    """Returns the GPU memory of the chat model that would make way for another."""
    plans = (resident.deployment.plan for resident in residents)
    return sum(plan.gpu_bytes for plan in plans if plan.needs_gpu_alone)


class MemoryAccount:
    """Charges each model what it was estimated to need, or what it holds if that is more.

    The system's own figure would not do. It counts mapped weights as available, so it would admit
    models until they paged one another out.
    """

    def __init__(
        self, max_models: int, available_bytes: Callable[[], int], reserved_bytes: Callable[[], int]
    ) -> None:
        """`reserved_bytes` is what the prefix cache has been promised and has not yet taken."""
        self._max_models = max_models
        self._available_bytes = available_bytes
        self._reserved_bytes = reserved_bytes

    def total_bytes(self, residents: Collection[Resident]) -> int:
        """Returns the memory that a model would have if it were the only one."""
        held = sum(resident.deployment.private_bytes() for resident in residents)
        return self._available_bytes() + held

    def next_to_unload(self, plan: AnyPlan, residents: Collection[Resident]) -> Resident | None:
        """Picks the model to unload, idle and longest unused first, or None once the plan fits."""
        # A chat model is fitted to the whole GPU, so two never meet there.
        rivals = [
            r for r in residents if plan.needs_gpu_alone and r.deployment.plan.needs_gpu_alone
        ]
        candidates = rivals or ([] if self._fits(plan, residents) else residents)
        return min(candidates, key=lambda each: (each.is_busy, each.last_used), default=None)

    def _fits(self, plan: AnyPlan, residents: Collection[Resident]) -> bool:
        charged = sum(
            max(each.deployment.plan.needed_bytes, each.deployment.private_bytes())
            for each in residents
        )
        budget = DEFAULT_MEMORY_SHARE * (self.total_bytes(residents) - self._reserved_bytes())
        return len(residents) < self._max_models and charged + plan.needed_bytes <= budget
