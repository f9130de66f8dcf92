"""Finds a request that kills verifiers, without blaming those that ran beside it."""

import asyncio
from collections import Counter

from sdcpd.router.registry import Instance

FAILURES_TO_SUSPECT = 2
FAILURES_TO_GIVE_UP = 5
# Another party's verifier that fails a session this often is not asked to serve it again.
FAILURES_TO_RULE_OUT = 2


class FailureCount:
    """How often one session has lost its verifier since its last token.

    A verifier that dies takes all its sessions with it, so the count alone cannot say which was
    the cause. Suspects therefore take turns in `quarantine`, each until it gives a token. The
    innocent get through, and the guilty one goes on failing until it is given up.
    """

    def __init__(self, quarantine: asyncio.Lock) -> None:
        self._quarantine = quarantine
        self._is_in_quarantine = False
        self._failed: list[Instance] = []
        self._at_foreign: Counter[Instance] = Counter()
        # Verifiers that have shown that they cannot serve the session, though others may.
        self.ruled_out: set[Instance] = set()

    @property
    def _count(self) -> int:
        """The failures that count, which leave out a verifier that came back without a restart."""
        return sum(not verifier.was_only_silent for verifier in self._failed)

    @property
    def is_too_many(self) -> bool:
        return self._count >= FAILURES_TO_GIVE_UP

    def add(self, verifier: Instance) -> None:
        self._failed.append(verifier)

    def add_foreign(self, verifier: Instance, is_final: bool) -> None:
        """Blames another party's verifier, whose model or limits may differ, for a failure."""
        self._at_foreign[verifier] += 1
        if is_final or self._at_foreign[verifier] >= FAILURES_TO_RULE_OUT:
            self.ruled_out.add(verifier)

    async def wait_if_suspect(self) -> None:
        if self._count >= FAILURES_TO_SUSPECT and not self._is_in_quarantine:
            await self._quarantine.acquire()
            self._is_in_quarantine = True

    def reset(self) -> None:
        self._failed.clear()
        self._at_foreign.clear()
        if self._is_in_quarantine:
            self._is_in_quarantine = False
            self._quarantine.release()
