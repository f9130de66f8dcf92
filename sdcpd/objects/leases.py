"""Small immutable objects, kept in the store's memory for as long as their lease runs."""

from dataclasses import dataclass

from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.references import Reference

BUDGET_BYTES = 256 << 20
LEASE_S = 120.0
# Charged on top of an object's length, so that the budget bounds the number of objects too.
OVERHEAD_BYTES = 1024


@dataclass
class _Leased:
    data: bytes
    owner: str
    remaining_s: float = LEASE_S


class LeasedObjects:
    """Holds objects within a budget, each until its owner ends its lease or that runs out."""

    def __init__(self, budget_bytes: int = BUDGET_BYTES) -> None:
        self._free_bytes = budget_bytes
        self._held: dict[Reference, _Leased] = {}

    def __len__(self) -> int:
        return len(self._held)

    def put(self, reference: Reference, data: bytes, owner: str) -> None:
        """Stores an object, or raises Problem. Putting the same bytes again renews the lease."""
        if held := self._held.get(reference):
            if held.data != data:
                raise Problem(Code.CONFLICT, "an object cannot be changed")
            held.remaining_s = LEASE_S
            return
        if len(data) + OVERHEAD_BYTES > self._free_bytes:
            raise Problem(Code.UNAVAILABLE, "the cache is full of leased objects")
        self._free_bytes -= len(data) + OVERHEAD_BYTES
        self._held[reference] = _Leased(data, owner)

    def get(self, reference: Reference) -> bytes | None:
        held = self._held.get(reference)
        return held.data if held else None

    def end_lease(self, reference: Reference, owner: str) -> None:
        if held := self._held.get(reference):
            if held.owner != owner:
                raise Problem(Code.FORBIDDEN, "the lease is another instance's")
            self._free_bytes += len(self._held.pop(reference).data) + OVERHEAD_BYTES

    def age(self, seconds: float) -> None:
        """Counts `seconds` off each lease, and drops the objects whose lease has run out."""
        for reference, held in list(self._held.items()):
            held.remaining_s -= seconds
            if held.remaining_s <= 0:
                self.end_lease(reference, held.owner)
