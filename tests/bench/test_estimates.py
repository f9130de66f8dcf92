import random
from collections import namedtuple

import psutil
import pytest

from sdcpd.bench import machine
from sdcpd.bench.estimate import Estimate, ratio_of_sums
from sdcpd.bench.passes import ROWS, target_figures


@pytest.mark.parametrize("num_pairs", [2, 3, 6, 12])
def test_an_interval_holds_the_true_ratio_nineteen_times_in_twenty_however_few_the_pairs(num_pairs):
    randomness = random.Random(num_pairs)

    def pair():
        load = randomness.lognormvariate(0, 0.3)  # It slows both alike.
        return tuple(each * load * randomness.lognormvariate(0, 0.1) for each in (1.5, 1))

    intervals = [ratio_of_sums([pair() for _ in range(num_pairs)]).interval for _ in range(600)]
    assert 0.92 < sum(low < 1.5 < high for low, high in intervals) / len(intervals) < 0.98


def test_too_few_measurements_give_no_interval():
    assert ratio_of_sums([(3, 2)]) == Estimate(1.5, None, 1)
    assert ratio_of_sums([(3, 2), (0, 0)]) == Estimate(1.5, None, 2)
    assert ratio_of_sums([(0, 2), (0, 2)]).shown() == "-"


def test_one_row_is_set_against_the_read_and_more_against_the_greater_bound():
    times = {"read": [3, 3]}
    for rows in ROWS:
        times |= {f"pass {rows}": [12, 12], f"arithmetic {rows}": [rows, rows]}
    figures = target_figures(times)
    greater = [figures[f"pass of {n} over the greater of read and arithmetic"] for n in (2, 4)]
    assert [each.value for each in (figures["pass of 1 over the read"], *greater)] == [4, 4, 3]


def test_the_machine_is_named_by_its_design_and_its_stolen_time(tmp_path, monkeypatch):
    (info := tmp_path / "cpuinfo").write_text(
        "cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n\nmodel\t\t: 2\n"
    )
    monkeypatch.setattr(machine, "CPU_INFO", info)
    Times = namedtuple("Times", "user idle steal guest")
    monkeypatch.setattr(psutil, "cpu_times", [Times(80, 25, 8, 9), Times(5, 5, 3, 0)].pop)
    expected = "AMD EPYC (family 25, model 1); 5.0% of the time was stolen"
    assert str(machine.MachineWatch().so_far()) == expected
