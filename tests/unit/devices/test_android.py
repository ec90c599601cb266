"""The parsers and the record, on dumps written for the project."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.devices.android.parsing import filter_getprop, gles_renderer, parse_getprop, parse_npu_libraries
from execubench.devices.android.probe import device_record
from execubench.devices.android.readings import (
    battery_celsius,
    parse_process_meminfo,
    parse_readings,
    parse_thermal_zones,
    parse_thermalservice,
)
from execubench.schemas.device import DeviceRecord
from tests.support.phone_dumps import DUMPS, SERIAL, cpus_dump, thermal_dump


def values(dumps, *names):
    facts = device_record(dumps).facts
    return [facts[name].value for name in names]


def getprop(properties):
    return "".join(f"[{key}]: [{value}]\n" for key, value in properties.items())


def test_a_phone_that_no_table_knows():
    record = device_record(DUMPS)
    assert record.id.startswith("acme-one-15-")
    expected = {
        "soc": ("AC100", "reported"),
        "soc_name": (None, "unknown"),
        "kernel": ("6.1.0-acme", "reported"),
        "topology": ("1+3+4", "derived"),
        "cpu": ("1 x Cortex-X4 at 3012.5 MHz, 3 x Cortex-A720 at 2600 MHz, 4 x Cortex-A520 at 1950 MHz", "derived"),
        "cpu_features": ("asimd fp", "reported"),
        "all_big_cores": (False, "derived"),
        "marketed_ram_gb": (8, "derived"),
        "memory_bandwidth_gb_s": (None, "unknown"),
        "bf16_tflops": (None, "unknown"),
        "gpu": ("Acme G1 MC2", "reported"),
        "fixed_performance_mode": (True, "reported"),
        "simpleperf": (None, "unknown"),
        "battery_c": (31.2, "reported"),
        "soc_c": (41.5, "reported"),
    }
    assert {name: (record.facts[name].value, record.facts[name].provenance) for name in expected} == expected
    assert [(each.name, each.governor) for each in record.clock_domains] == [(f"policy{n}", None) for n in (7, 4, 0)]
    assert record.npu_libraries == {"Qualcomm": ["libQnnHtp.so"]}


def test_only_a_new_firmware_is_a_new_id():
    updated = DUMPS | {"getprop": DUMPS["getprop"].replace("AB1/100", "AB1/101")}
    assert device_record({"getprop": DUMPS["getprop"]}).id == device_record(DUMPS).id != device_record(updated).id


def test_the_filter_keeps_what_the_parser_reads_and_no_identifier():
    kept = filter_getprop(DUMPS["getprop"] + f"[ro.hardware]: [cut off[ro.serialno]: [{SERIAL}]\n")
    assert SERIAL not in kept
    assert parse_getprop(kept) == parse_getprop(DUMPS["getprop"])
    assert parse_getprop(kept)["ro.board.platform"] == "heron"


@pytest.mark.parametrize("missing", DUMPS)
def test_a_missing_dump_changes_no_other_known_value(missing):
    whole = device_record(DUMPS).facts
    rest = device_record(DUMPS | {missing: ""}).facts
    changed = {name: fact.value for name, fact in rest.items() if fact.value not in (None, whole[name].value)}
    assert changed == {"vkjson": {"gpu": "Acme G1"}, "thermalservice": {"soc_c": 45.0}}.get(missing, {})
    assert rest["topology"].value == rest["tiers"].value == "1+3+4"


@pytest.mark.parametrize(
    ("domains", "expected"),
    [
        ([((0, 1), "410fd811", 2000), ((2,), "410fd851", 3000)], ["1+2", "1+2", True]),
        ([((0, 1), "410fd811", 2000), ((2,), "410ffff1", 3000)], ["1+2", "1+2", None]),
        ([((0, 1), "410fd801", 2000), ((2,), "410ffff1", 3000)], ["1+2", "1+2", False]),
        ([((0, 1), "410fd811", 2000), ((2,), "410fd811", 2000)], ["2+1", "3", True]),
        ([((0, 1, 2), "410fd051", 2000), ((3,), "410fd0b1", 2000)], ["1+3", "1+3", False]),
        ([((0, 1), "514f0014", 2000)], ["2", "2", True]),
        ([((0, 1), "534f0010", 2000)], ["2", "2", None]),
    ],
)
def test_domains_tiers_and_all_big_cores(domains, expected):
    assert values({"cpus": cpus_dump(domains)}, "topology", "tiers", "all_big_cores") == expected


def test_an_offline_core_keeps_its_domain_and_gets_no_design():
    before, after = DUMPS["cpus"].split("== cpu6\n")
    cpus = f"{before}== cpu6\nregs/identification/midr_el1=<unreadable>\n{after[after.index('== cpu7') :]}"
    dumps = {"cpus": cpus, "cpufreq_policies": DUMPS["cpufreq_policies"].replace("4 5 6", "4 5")}
    assert values(dumps, "cores", "topology", "tiers") == [8, "1+3+4", None]


def test_a_dump_that_was_cut_short_gives_no_smaller_phone():
    assert values({"cpus": DUMPS["cpus"].partition("== cpu7")[0]}, "cores", "topology", "max_mhz") == [8, None, None]


def test_one_cpuinfo_block_for_all_cores_names_no_design():
    text = "processor : 0\nprocessor : 1\nCPU implementer : 0x41\nCPU part : 0xd09\nHardware : AC1\n"
    assert [core.design for core in device_record({"cpuinfo": text}).cores] == [None, None]
    assert values({"cpuinfo": text}, "soc", "cores", "all_big_cores") == ["AC1", None, None]
    assert values({"cpuinfo": text.replace("d09", "d03")}, "all_big_cores") == [False]


@pytest.mark.parametrize(
    ("gib", "properties", "expected"),
    [
        (10.83, {}, (12, "derived")),
        (3.37, {}, (4, "derived")),
        (40, {}, (None, "unknown")),
        *((7.2, {"ro.boot.ddr_size": size}, (8, "reported")) for size in ("8", "8GiB", "8192", "8589934592")),
        (7.2, {"ro.boot.ddr_size": "3"}, (8, "derived")),
        (11.2, {"ro.product.model": "23090RA98G"}, (12, "published")),
        (15.2, {"ro.product.model": "SM-S938U1"}, (16, "derived")),
    ],
)
def test_marketed_ram(gib, properties, expected):
    dumps = {"meminfo": f"MemTotal: {gib * 2**20:.0f} kB", "getprop": getprop(properties)}
    fact = device_record(dumps).facts["marketed_ram_gb"]
    assert (fact.value, fact.provenance) == expected


@pytest.mark.parametrize(
    ("model", "soc", "name"),
    [("SM-X730", "MT6991", "Dimensity 9400+"), ("Other", "MT6991", None), ("Other", "SM8750", "Snapdragon 8 Elite")],
)
def test_a_code_of_several_chips_is_not_named(model, soc, name):
    assert values({"getprop": getprop({"ro.product.model": model, "ro.soc.model": soc})}, "soc_name") == [name]


@pytest.mark.parametrize(
    "sensors",
    [
        [],
        [("a", 2, 0.0), ("b", 5, -20.0), ("c", 1, "-3.4028235E38"), ("d", 0, "NaN"), ("e", 0, "3.4E38")],
        [("volts", 6, 4.2), ("amps", 7, 2.0), ("percent", 8, 80.0)],
    ],
)
def test_cached_and_placeholder_temperatures_are_no_readings(sensors):
    assert [each.name for each in parse_thermalservice(thermal_dump(*sensors, ("real", 3, 30.0))).sensors] == ["real"]


def test_a_value_that_cpu_gpu_and_npu_share_is_the_chips():
    raw = {"thermalservice": thermal_dump(("CPU", 0, 44.1), ("GPU", 1, 44.1), ("NPU", 9, 44.1))}
    assert parse_readings(raw)["soc_c"] == 44.1


def test_a_service_with_no_sensor_gives_no_all_clear():
    assert parse_thermalservice(thermal_dump(status=0)).status is None


def test_of_two_domains_with_one_top_clock_the_one_of_more_capacity_is_first():
    dump = cpus_dump([((0, 1, 2), "410fd411", 2400000), ((3,), "410fd411", 2400000)])
    dump = dump.replace("== cpu0\n", "== cpu0\ncpu_capacity=1003\n").replace(
        "== cpu3\n", "== cpu3\ncpu_capacity=1024\n"
    )
    assert values({"cpus": dump}, "topology") == ["1+3"]


def test_a_status_that_is_absent_or_forced_is_none():
    assert parse_thermalservice(thermal_dump(status=3)).status == 3
    assert parse_thermalservice(thermal_dump().replace("Override: false", "Override: true")).status is None
    assert parse_thermalservice("Can't find service: thermalservice").status is None
    assert parse_thermalservice(thermal_dump().partition("Current temp")[0]).sensors == []


def test_zones_that_hold_no_temperature():
    zones = ["cpu-1 40100", "soc 100", "vbat 4285", "ibat 12000", "cpu-hw-trip-0 95000", "gpu -273000", "gpu"]
    (sensor,) = parse_thermal_zones("\n".join(f"thermal_zone{n} {zone}" for n, zone in enumerate(zones)))
    assert sensor.name == "cpu-1"
    assert sensor.type == 0
    assert sensor.celsius == 40.1


def test_battery():
    text = DUMPS["battery"]
    assert battery_celsius(text) == 31.2
    assert battery_celsius(text.replace("  temperature: 312\n", "")) is None
    assert battery_celsius(f"  (UPDATES STOPPED -- use 'reset' to restart)\n{text}") is None


def test_a_process_s_memory_comes_from_the_summary():
    row = "   TOTAL   11   22   33\n"
    found = parse_process_meminfo(f"{row}  TOTAL PSS:  500   TOTAL RSS:  700   TOTAL SWAP PSS:  0\n")
    assert found == {"pss_kib": 500, "rss_kib": 700}
    assert parse_process_meminfo(f"{row}  TOTAL:  500   TOTAL SWAP PSS:  9\n") == {"pss_kib": 500}
    assert parse_process_meminfo("No process found for: 1") == {}


def test_gpu_and_npu_names():
    assert gles_renderer("Acme Co., Ltd., ANGLE (Acme X1) on Vulkan 1.3, OpenGL ES 3.2 (a, b)") == "Acme X1"
    assert parse_npu_libraries("libinput.so  libenn_user.so\r\n") == {"Samsung": ["libenn_user.so"]}
    assert parse_npu_libraries("libinput.so") == {}
    assert parse_npu_libraries("ls: /vendor/lib64: Permission denied") is None


PIECES = ["\n", "\r", "=", ":", "[", "]", "-", "0", "9" * 5000, "E999", "²", "\x00", "== cpu9\n", "== policy3\n", " 99"]
EDIT = st.tuples(st.floats(0, 1), st.integers(0, 40), st.sampled_from(PIECES) | st.text(max_size=5))


@pytest.mark.parametrize("name", DUMPS)
@given(edits=st.lists(EDIT, min_size=1, max_size=6))
def test_a_damaged_dump_still_gives_a_record(name, edits):
    text = DUMPS[name]
    for place, length, piece in edits:
        start = int(place * len(text))
        text = text[:start] + piece + text[start + length :]
    for dumps in (DUMPS | {name: text}, {name: text}):
        record = device_record(dumps)
        assert DeviceRecord.model_validate_json(record.model_dump_json()) == record
        for shape in filter(None, (record.facts[key].value for key in ("topology", "tiers"))):
            assert sum(map(int, shape.split("+"))) == record.facts["cores"].value
    parse_process_meminfo(text)
