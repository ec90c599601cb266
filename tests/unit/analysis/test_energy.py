"""Power from readings. The dumps and currents are as their owners published them."""

import random
from itertools import cycle

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from execubench.analysis.energy import UnknownEnergyError, battery_share, power_of
from execubench.devices import rapl
from execubench.devices.android.energy import parse_battery, parse_number, parse_rails
from execubench.devices.base import NoMeterError
from execubench.schemas.job import Meter
from execubench.schemas.sample import EnergyReading

S = 10**9
IDLE, LOAD = (0, 60 * S), (60 * S, 660 * S)
BATTERY = Meter(source="battery", current_from="sysfs", cells=1, idle_ns=IDLE)
VOLTS = 3.9
SAMSUNG_ON_USB = """Current Battery Service state:
  AC powered: false
  USB powered: true
  Max charging voltage: 0
  Charge counter: 2967000
  status: 5
  level: 100
  scale: 100
  voltage: 4324
  current now: 0
  charge counter: 2967000
"""


def discharging(load_ma=800, unit=-1000, step_uah=1000, change=lambda at_s, reading: {}):
    """A phone that idles at 100 mA. ``unit`` is what it reports for each mA of discharge."""
    noise = random.Random(0)
    charge_uah = 3_000_000
    readings = []
    for tick in range(1321):
        ma = (load_ma if tick >= 120 else 100) * noise.uniform(0.8, 1.2)
        charge_uah -= 1000 * ma * 0.5 / 3600
        read = {"current": round(unit * ma), "charge_uah": int(charge_uah // step_uah * step_uah), "is_powered": False}
        read |= {"voltage_mv": int(1000 * VOLTS), "level": round(charge_uah / 4e6, 2), "screen": "on"}
        readings.append(EnergyReading(t_ns=tick * S // 2, **read | change(tick / 2, read)))
    return readings


@pytest.mark.parametrize("unit", [-1000, -1, 1, 1000], ids=["Galaxy S26", "Galaxy S21", "OPLUS", "Mi A1"])
def test_each_unit_and_sign_gives_the_same_power(unit):
    readings = discharging(unit=unit)
    power = power_of(BATTERY, readings, LOAD)
    assert (power.mw, power.idle_mw) == pytest.approx((800 * VOLTS, 100 * VOLTS), rel=0.03)
    assert power.scope == "battery"
    assert battery_share(readings, LOAD) == pytest.approx(800 / 6 / 4000, rel=0.03)


def test_perfettos_currents_count_though_their_counter_stands_still():
    currents = cycle([-1469687, -1434062])

    def as_published(at_s, _):
        return {"charge_uah": 2085000} | ({"current": next(currents)} if at_s >= 60 else {})

    assert power_of(BATTERY, discharging(change=as_published), LOAD).mw == pytest.approx(1451.87 * VOLTS, rel=1e-3)


@pytest.mark.parametrize(("voltage_mv", "volts"), [(3900, 7.8), (7800, 7.8)])
def test_two_cells_count_once(voltage_mv, volts):
    readings = discharging(change=lambda *_: {"voltage_mv": voltage_mv})
    assert power_of(BATTERY.model_copy(update={"cells": 2}), readings, LOAD).mw == pytest.approx(800 * volts, rel=0.03)


@pytest.mark.parametrize("current", [None, 0])
def test_a_charge_counter_alone_gives_the_whole_power(current):
    power = power_of(BATTERY, discharging(change=lambda *_: {"current": current}), LOAD)
    assert (power.mw, power.idle_mw) == (pytest.approx(800 * VOLTS, rel=0.03), None)


CAPPED_S26 = [2343, 0, 10156, -10156, 5468]
DOUBTS = {
    "on a charger": lambda *_: parse_battery(SAMSUNG_ON_USB),
    "changes its sign": lambda at_s, _: {"current": CAPPED_S26[int(2 * at_s) % 5], "charge_uah": 2967000},
    "frozen": lambda at_s, _: {"is_frozen": at_s > 600},
    "stands still": lambda *_: {"current": -800_000, "charge_uah": 2967000},
    "under 10 readings": lambda at_s, read: {} if at_s < 300 else {"current": None, "charge_uah": None},
    "fits neither": lambda _, read: {"current": read["current"] // 50},
    "disagree": lambda _, read: {"current": read["current"] // 2},
    "no more than the idle": lambda at_s, read: {"current": 9 * read["current"]} if at_s < 60 else {},
    "screen went": lambda at_s, _: {"screen": "off"} if 100 < at_s < 130 else {},
    "counter rose": lambda at_s, read: {"charge_uah": read["charge_uah"] + 500_000 * (at_s > 300)},
    "was reset": lambda at_s, read: {"current": None, "charge_uah": read["charge_uah"] - 500_000 * (at_s > 300)},
    "other sign": lambda at_s, read: {"current": -read["current"]} if at_s < 60 else {},
}


@pytest.mark.parametrize("reason", DOUBTS)
def test_every_doubt_makes_it_unknown(reason):
    with pytest.raises(UnknownEnergyError, match=reason):
        power_of(BATTERY, discharging(change=DOUBTS[reason]), LOAD)


def counters(watts, wrap_uj):
    used = (1e6 * (10 * min(tick, 60) + watts * max(tick - 60, 0)) for tick in range(661))
    return [EnergyReading(t_ns=tick * S, counters_uj={"package-0": int(uj % wrap_uj)}) for tick, uj in enumerate(used)]


def test_a_counter_that_wraps_is_followed_and_one_that_is_reset_is_not():
    meter = Meter(source="rapl", wraps_uj={"package-0": 20 * 10**9}, idle_ns=IDLE)
    power = power_of(meter, counters(100, 20 * 10**9), LOAD)
    assert (power.mw, power.idle_mw, power.scope) == (pytest.approx(100_000), pytest.approx(10_000), "package")
    for wraps in ({"package-0": 262 * 10**9}, None):
        with pytest.raises(UnknownEnergyError, match="was reset"):
            power_of(meter.model_copy(update={"wraps_uj": wraps}), counters(100, 20 * 10**9), LOAD)
    with pytest.raises(UnknownEnergyError, match="stand still"):
        power_of(meter, counters(0, 20 * 10**9), LOAD)


def test_only_packages_are_read_on_a_pc(tmp_path, monkeypatch):
    monkeypatch.setattr(rapl, "POWERCAP", tmp_path)
    with pytest.raises(NoMeterError, match="no RAPL"):
        rapl.RaplMeter()
    zones = {"rapl:0": "package-0", "rapl:0:0": "core", "rapl:1": "psys", "rapl-mmio:0": "package-0"}
    for count, (zone, name) in enumerate(zones.items(), 1):
        (folder := tmp_path / f"intel-{zone}").mkdir()
        for file, text in {"name": name, "energy_uj": count, "max_energy_range_uj": 262143328850}.items():
            (folder / file).write_text(f"{text}\n")
    assert rapl.RaplMeter().read() == {"counters_uj": {"package-0": 1}}


def test_a_dump_and_a_parcel_are_read():
    found = parse_battery(SAMSUNG_ON_USB)
    assert (found["charge_uah"], found["voltage_mv"], found["current"], found["level"]) == (2967000, 4324, 0, 1)
    parcel = "Result: Parcel(\n  0x00000000: 00000000 {} 00000001 {} '.....deadbeef...'\n  0x00000010: {} '....')"
    assert parse_number(parcel.format("00000000", "ffe99309", "ffffffff")) == -1469687
    assert parse_number(parcel.format("ffffffff", "00000001", "00000000")) is None
    assert parse_number(parcel.format("00000000", "00000000", "80000000")) is None
    assert parse_number("") is None


def test_rails_are_read_from_a_trace_that_perfetto_encoded_however_it_is_cut():
    trace = Trace()
    described = trace.packet.add(timestamp=1).power_rails
    for index, name in enumerate(["CPU", "GPU"]):
        described.rail_descriptor.add(index=index, rail_name=name, subsys_name="x", sampling_rate=1022)
    expected = [(1000 * poll, {"CPU": 2**40 * poll, "GPU": poll}) for poll in (1, 2, 3)]
    for time_ms, energies in expected:
        trace.packet.add().battery.capacity_percent = 0.5
        rails = trace.packet.add(timestamp=time_ms).power_rails
        for index, energy in enumerate(energies.values()):
            rails.energy_data.add(index=index, timestamp_ms=time_ms, energy=energy)
    data = trace.SerializeToString()
    assert parse_rails(data) == expected
    assert all(parse_rails(data[:end]) in (expected[:n] for n in range(3)) for end in range(len(data)))
