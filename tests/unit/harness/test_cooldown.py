"""The gate, on a clock that only sleeping moves."""

import math

import pytest

from execubench.harness.recorder import CooldownGate
from execubench.schemas.protocol import Protocol
from execubench.schemas.sample import SampleRecord


def gate_of(reading_at, **protocol):
    """``reading_at`` takes the seconds since the start."""
    slept = []

    def read():
        return SampleRecord(t_ns=clock(), trigger="cooldown", **reading_at(sum(slept)))

    def clock():
        return int(sum(slept) * 1e9)

    return CooldownGate(read, Protocol(**protocol), clock, slept.append)


@pytest.mark.parametrize(
    ("readings", "outcome", "waited_s"),
    [
        ([{}], "no_sensor", 0),
        ([{"thermal_status": 1}, {"thermal_status": 0, "skin_c": 36}, {"thermal_status": 0, "skin_c": 34}], "cool", 2),
        ([{"battery_c": 40}] * 9, "timed_out", 5),
        ([{"battery_c": 40}, {}, {"thermal_status": 0}, {"battery_c": 30}], "cool", 3),
        ([{"soc_c": 85}, {"soc_c": 60}], "cool", 1),
        ([{"soc_c": 85, "skin_c": 30}], "cool", 0),
    ],
)
def test_cooling_waits_up_to_its_limit(readings, outcome, waited_s):
    found = gate_of(lambda seconds: readings[int(seconds)], cooldown_limit_s=5).wait()
    assert found.outcome == outcome
    assert found.waited_s == waited_s


@pytest.mark.parametrize(
    "idle",
    [
        {"thermal_status": 0, "skin_c": 36.063, "battery_c": 32.0},
        {"thermal_status": 0, "skin_c": 30.7, "battery_c": 35.3},
        {"thermal_status": 1, "skin_c": 37.0},
    ],
    ids=["Redmi Note 13", "Galaxy Tab S9", "Galaxy S24 Ultra"],
)
def test_a_phone_that_idles_warm_is_waited_for_once(idle):
    gate = gate_of(lambda seconds: idle)
    waits = [gate.wait() for _ in range(15)]
    assert {each.outcome for each in waits} == {"idle"}
    assert sum(each.waited_s for each in waits) == 60


def test_a_phone_that_is_still_cooling_is_waited_for():
    found = gate_of(lambda seconds: {"skin_c": 31 + 8 * math.exp(-seconds / 300)}).wait()
    assert found.outcome == "cool"
    assert found.waited_s == 208


def test_a_phone_that_stays_hot_is_flagged_without_the_whole_wait():
    found = gate_of(lambda seconds: {"skin_c": 41}).wait()
    assert found.outcome == "timed_out"
    assert found.waited_s == 60
    assert found.idle_sample_ns is None


@pytest.mark.parametrize("idle_c", [30, 36])
def test_a_phone_that_stays_warmer_than_its_own_idle_state_is_flagged(idle_c):
    readings = {"skin_c": idle_c}
    gate = gate_of(lambda seconds: readings)
    gate.wait()
    readings["skin_c"] = 38
    assert gate.wait().outcome == "timed_out"
