"""Counts what section 8 asks a verifier to show, since it started."""

from collections import Counter

from sdcpd.protocol.messages import Action, Totals
from sdcpd.protocol.records import Record


class Tally:
    def __init__(self) -> None:
        self.num_stale_bases = 0
        self._num_accepted = self._num_self_decoded = 0
        self._draft_lengths: Counter[int] = Counter()
        self._actions: Counter[int] = Counter()

    def add(self, record: Record) -> None:
        if verdict := record.x_verdict:
            self._num_accepted += verdict.accepted
            self._draft_lengths[verdict.drafted] += 1
            self._actions[verdict.action] += 1
        else:
            self._num_self_decoded += len(record.emitted)

    def totals(self) -> Totals:
        longest = max(self._draft_lengths, default=0)
        return Totals(
            accepted=self._num_accepted,
            self_decoded=self._num_self_decoded,
            stale_bases=self.num_stale_bases,
            draft_lengths=tuple(self._draft_lengths[m] for m in range(1, longest + 1)),
            actions=tuple(self._actions[action] for action in Action),
        )
