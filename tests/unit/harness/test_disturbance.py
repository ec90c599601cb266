"""Seeing other processes."""

from types import SimpleNamespace

import pytest

from execubench.devices.procfs import parse_schedstats, parse_stat
from execubench.harness.measurement import ProcessorTimes, disturbances, is_mostly_contended
from execubench.schemas.protocol import Protocol

MS = 1_000_000


def spec(in_turns=False):
    return SimpleNamespace(
        protocol=Protocol(), workloads=[SimpleNamespace(is_in_turns=in_turns, is_in_short_turns=False)]
    )


def readings(run, wait, others, cores, step_ms=1000, count=2):
    """Counters that grow at these rates, in cores."""
    times = [step * step_ms for step in range(count)]
    return [ProcessorTimes(t * MS, round(run * t), round(wait * t), round((run + others) * t), cores) for t in times]


@pytest.mark.parametrize(
    ("run", "wait", "others", "cores", "is_contended"),
    [
        pytest.param(2, 0.02, 0, 2, False, id="idle"),
        pytest.param(0.67, 1.33, 1.33, 2, True, id="four busy loops on two cores"),
        pytest.param(1.33, 0.67, 0.67, 2, True, id="one busy loop on two cores"),
        pytest.param(4, 0, 4, 64, False, id="four busy loops on many cores"),
        pytest.param(1, 0, 6, 8, True, id="a core of its own on a busy phone"),
        pytest.param(2, 2, 0.05, 2, False, id="more threads than cores"),
    ],
)
def test_what_counts_as_contended(run, wait, others, cores, is_contended):
    (found,) = disturbances(readings(run, wait, others, cores), [(1, 999 * MS)], spec(), Protocol())
    assert found.other_load_cores == pytest.approx(others)
    assert found.core_wait_share == pytest.approx(wait / (run + wait))
    assert found.is_contended == is_contended


def test_a_short_request_is_judged_with_its_surroundings_but_not_a_turn():
    busy = readings(0.1, 0, 1.9, 2, step_ms=10, count=100)
    spans = [(1, 9 * MS), (981 * MS, 989 * MS)]
    assert is_mostly_contended(busy, spans, spec(), Protocol())
    assert disturbances(busy, spans, spec(in_turns=True), Protocol()) == [None, None]


def test_missing_readings_give_no_all_clear():
    assert disturbances([], [(1, 2)], spec(), Protocol()) == [None]
    assert disturbances(readings(1, 0, 0, 2), [(1, 2000 * MS)], spec(), Protocol()) == [None]


def test_the_kernels_accounts_are_read():
    stat = "cpu  100 2 30 9000 500 4 5 6 7 0\ncpu0 1 1 1 1 1 1 1 1 0 0\ncpu3 1 1 1 1 1 1 1 1 0 0\nintr 5 0 0\n"
    assert parse_stat(stat) == {"busy_ms": 1470, "cores": 2}
    assert parse_stat("cat: /proc/stat: Permission denied") == {}
    assert parse_schedstats("3000000 1500000 9\n\n4000000 500000 2") == {"engine_run_ms": 7, "engine_wait_ms": 2}
    assert parse_schedstats("0 0 0") == {}
