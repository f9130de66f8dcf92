"""Divides the cores among the models that are at work."""

import mmap

from sdcpd.objects.shared_memory import create_nameless_file


class CoreShare:
    """One byte of shared memory: `serve` writes how many models are busy, and workers read it.

    A pass's threads spin while they wait for one another, so two models that each took every core
    would spend most of their time waiting. With a share each, none waits for a thread that has no
    core. Unlike a lock, this cannot be held by a frozen worker.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        """A worker gives the descriptor that it has inherited. Without one, a share is made."""
        self.descriptor = create_nameless_file("cores", 1) if descriptor is None else descriptor
        self._memory = mmap.mmap(self.descriptor, 1)
        self._num_busy_models = 0
        self._extra_workers: set[object] = set()

    def set_busy_models(self, count: int) -> None:
        self._num_busy_models = count
        self._write()

    def set_extra_work(self, worker: object, is_at_work: bool) -> None:
        """Counts as a further model a worker that computes beside the others of its own model."""
        (self._extra_workers.add if is_at_work else self._extra_workers.discard)(worker)
        self._write()

    def _write(self) -> None:
        self._memory[0] = self._num_busy_models + len(self._extra_workers)

    def of(self, threads: int) -> int:
        """Says how many of a worker's threads its next pass may use."""
        return max(1, threads // max(1, self._memory[0]))
