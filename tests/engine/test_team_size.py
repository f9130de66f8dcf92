"""The size of the team, on simulated machines and on this one."""

import os
import sys

import numpy as np
import pytest

from sdcpd.config.tuning import UNTUNED
from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.kernels.native import Kernels, Type, random_weights
from sdcpd.engine.kernels.team_size import BLIND_WAIT_S, LONGEST_WAIT_S, TeamSize, Usage
from tests.support.real_engine import in_new_process

# The work of a pass, in seconds of one core.
PASS_S = 0.04


class Machine:
    """Runs passes on a simulated clock. `fare` gives a team's useful cores and coreless threads."""

    def __init__(self, threads):
        self.threads, self.usage, self.now = threads, Usage(), 0.0
        self.idle_s = 0.0
        self.team = TeamSize(self.usage, lambda: self.now, lambda: self.idle_s)

    def run(self, seconds, fare, unused_cores=99):
        """Returns the cores' worth of work that was done, on average.

        Other programs leave `unused_cores`. By default some are always idle, as under a quota.
        """
        start, num_passes = self.now, 0
        while self.now < start + seconds:
            self.size = self.team.for_next_pass(self.threads)
            useful, coreless = fare(self.size)
            wall_ns = int(1e9 * PASS_S / useful)
            self.usage.wall_ns += wall_ns
            self.usage.useful_ns += int(useful * wall_ns)
            self.usage.coreless_ns += coreless * wall_ns
            self.now += wall_ns / 1e9
            self.idle_s += max(0, unused_cores - self.size) * wall_ns / 1e9
            num_passes += 1
        return num_passes * PASS_S / (self.now - start)


def with_free_cores(count):
    return lambda size: (size, 0) if size <= count else (0.3 * count, min(size, 2 * (size - count)))


def with_quota(cores):
    return lambda size: (size, 0) if size <= cores else (cores, size)


@pytest.mark.parametrize(("threads", "free"), [(2, 1), (4, 3), (8, 4), (16, 15), (16, 3), (64, 40)])
def test_it_nearly_matches_the_best_fixed_size_and_grows_back_afterwards(threads, free):
    machine = Machine(threads)
    assert machine.run(2, with_free_cores(threads)) == pytest.approx(threads)
    assert machine.run(60, with_free_cores(free)) > 0.9 * free
    machine.run(LONGEST_WAIT_S + 1, with_free_cores(threads))
    assert machine.size == threads


@pytest.mark.parametrize(("threads", "free"), [(2, 1), (8, 4), (16, 15)])
def test_it_tries_nothing_while_no_core_is_idle_and_so_grows_back_at_once(threads, free):
    machine = Machine(threads)
    machine.run(3, with_free_cores(free), free)
    for _ in range(10):
        # Between requests our own cores are idle.
        machine.now += 1
        machine.idle_s += free
        assert machine.run(1, with_free_cores(free), free) == pytest.approx(free)
    machine.run(0.6, with_free_cores(threads), threads)
    assert machine.size == threads


def test_it_grows_back_in_the_end_where_no_idle_time_is_reported():
    machine = Machine(8)
    machine.run(1, with_free_cores(2), unused_cores=0)
    machine.run(BLIND_WAIT_S + 2, with_free_cores(8), unused_cores=0)
    assert machine.size == 8


def test_a_single_stall_however_long_leaves_the_team_whole():
    machine = Machine(4)
    machine.run(1, with_free_cores(4))
    machine.run(0.001, lambda size: (0.05, size))
    assert machine.run(1, with_free_cores(4)) == pytest.approx(4)


def test_a_short_load_costs_only_a_short_time():
    machine = Machine(8)
    machine.run(0.2, with_free_cores(4))
    machine.run(1.5, with_free_cores(8))
    assert machine.size == 8


@pytest.mark.parametrize("cores", [1, 1.5, 2, 5])
def test_under_a_quota_it_uses_the_quota_without_many_threads_too_many(cores):
    machine = Machine(16)
    assert machine.run(30, with_quota(cores)) > 0.95 * cores
    assert machine.size <= 2 * cores + 1


def test_threads_that_wait_for_one_another_but_keep_their_cores_all_stay():
    machine = Machine(32)
    assert machine.run(5, lambda size: (0.5 * size, 0)) == pytest.approx(16)


def test_it_never_exceeds_what_the_pass_is_allowed():
    machine, random = Machine(1), np.random.default_rng(0)
    for _ in range(300):
        machine.threads = int(random.integers(1, 12))
        machine.run(random.uniform(0.01, 0.5), with_free_cores(int(random.integers(1, 12))))
        assert 1 <= machine.size <= machine.threads


def sizes_on_one_core(fixed_threads):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    kernels = Kernels(supported_variants()[0])
    kernels.tune(UNTUNED, fixed_threads)
    random = np.random.default_rng(0)
    weights = random_weights(Type.Q4_0, 1024, 1024, random)
    rows = random.standard_normal((512, 1024), np.float32)
    usage, sizes, worked_ns = Usage.in_dll(kernels._library, "sdcpd_usage"), set(), 0
    while worked_ns < 5e8:
        size = kernels.use_threads(4)
        before = usage.wall_ns
        kernels.matmul(Type.Q4_0, weights, rows, size)
        worked_ns += usage.wall_ns - before
        sizes.add(size)
    return sizes


@pytest.mark.skipif(
    sys.platform != "linux" or not supported_variants(), reason="needs ours, on Linux"
)
def test_real_threads_on_one_core_become_fewer_unless_they_are_fixed():
    assert min(in_new_process(sizes_on_one_core, False)) < 4
    assert in_new_process(sizes_on_one_core, True) == {4}
