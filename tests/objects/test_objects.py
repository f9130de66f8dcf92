import os
import random

import pytest

from sdcpd.objects.leases import LEASE_S, OVERHEAD_BYTES, LeasedObjects
from sdcpd.objects.shared_memory import ARENA_BYTES, SharedMemory, create_arena
from sdcpd.protocol.problems import Code, Problem
from sdcpd.protocol.references import Reference


def named(name):
    return Reference.within(bytes(16), str(name))


def refusal(action, *arguments):
    with pytest.raises(Problem) as raised:
        action(*arguments)
    return raised.value.code


def test_an_object_is_immutable_and_its_owners_until_the_lease_ends():
    objects = LeasedObjects(budget_bytes=OVERHEAD_BYTES + 10)
    objects.put(named("a"), b"one", "owner")
    assert refusal(objects.put, named("a"), b"two", "owner") == Code.CONFLICT
    assert refusal(objects.end_lease, named("a"), "other") == Code.FORBIDDEN
    assert refusal(objects.put, named("b"), b"two", "owner") == Code.UNAVAILABLE
    objects.age(LEASE_S - 1)
    objects.put(named("a"), b"one", "owner")
    objects.age(LEASE_S - 1)
    assert objects.get(named("a")) == b"one"
    objects.age(1)
    assert objects.get(named("a")) is None
    objects.put(named("b"), b"two", "owner")


@pytest.fixture(params=["memfd", "no memfd"])
def arena(request, monkeypatch):
    if request.param == "no memfd":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    descriptor = create_arena()
    yield descriptor
    os.close(descriptor)


def test_an_arena_has_its_whole_size_at_once_and_no_name(arena):
    status = os.fstat(arena)
    assert (status.st_size, status.st_nlink) == (ARENA_BYTES, 0)


def test_a_reader_of_shared_memory_gets_the_named_bytes_or_nothing(arena):
    writer, reader = SharedMemory([arena], own=0), SharedMemory([arena])
    randomness, leased, released, num_refused = random.Random(0), {}, {}, 0
    for step in range(200):
        data = bytes([step]) * randomness.choice((10, 5000, ARENA_BYTES // 5))
        if reference := writer.put(named(step), data):
            leased[reference] = data
        num_refused += reference is None
        if randomness.random() < 0.6 and leased:
            reference = randomness.choice(list(leased))
            assert writer.end_lease(reference)
            released[reference] = leased.pop(reference)
    assert num_refused
    assert all(reader.get(reference) == data for reference, data in leased.items())
    assert all(reader.get(reference) in (data, None) for reference, data in released.items())


def test_a_damaged_or_invented_place_in_shared_memory_is_a_miss(arena):
    memory = SharedMemory([arena], own=0)
    reference = memory.put(named("a"), b"rows")
    for name in ("b.shm0-0", "a.shm1-0", "a.shm0-1", f"a.shm0-{ARENA_BYTES}", "a"):
        assert memory.get(named(name)) is None
    assert memory.get(Reference.within(b"x" * 16, reference.name)) is None
    os.pwrite(arena, b"X", 25)
    assert memory.get(reference) is None
