"""The parsers on real phones' dumps."""

import json

import pytest

from execubench.devices.android.parsing import parse_gles
from execubench.devices.android.probe import device_record, dump_folders, read_dumps
from execubench.devices.android.processor import Processor, parse_cpuinfo
from execubench.devices.android.readings import SKIN, hottest, parse_process_meminfo, parse_thermalservice
from execubench.devices.phones import find_phones

# The marketed GB, the chip and the memory type.
PHONES = {
    "galaxy-s25-ultra": [12, "SM8750", None],
    "galaxy-tab-s11": [12, "MT6991", None],
    "lg-stylo-5": [3, "SDM450", None],
    "pixel-10": [12, "Tensor G5", "LPDDR5"],
}


@pytest.fixture
def phones(third_party_data):
    return third_party_data / "phones"


@pytest.fixture(params=PHONES)
def folder(request, phones):
    return phones / request.param


def design_name(kernel_macro):
    return "Oryon" if kernel_macro == "ORYON_X1" else kernel_macro.replace("CORTEX_", "Cortex-")


def built(folder):
    record = device_record(read_dumps(folder))
    facts = {name: fact.value for name, fact in record.facts.items()}
    return record, facts, json.loads((folder / "expected.json").read_text())


def test_system_memory_and_accelerators(folder):
    record, facts, expected = built(folder)
    assert {name: facts[name] for name in expected["reported"]} == expected["reported"]
    assert facts["mem_total_kib"] == expected["memory"]["mem_total_kib"]
    assert [facts["marketed_ram_gb"], facts["soc"], facts["memory_type"]] == PHONES[folder.name]
    assert {"gles": facts["gles"], "vulkan_device": facts["gpu"]} == expected["gpu"]
    libraries = {key.partition("-")[0]: names for key, names in expected["npu_runtimes"].items()}
    assert {maker.lower(): names for maker, names in record.npu_libraries.items()} == libraries
    accepted = expected["fixed_performance_mode"] == "accepted"
    assert facts["fixed_performance_mode"] == (accepted if (folder / "capabilities.txt").exists() else None)


def test_cores(folder):
    record, facts, expected = built(folder)
    cpu = expected["cpu"]
    names = ["topology", "tiers", "all_big_cores", "max_mhz"]
    assert [facts["cores"], *map(facts.get, names)] == [cpu["count"], *map(cpu.get, names)]
    assert facts["cpu_features"] == (" ".join(cpu["features"]) if (folder / "cpuinfo.txt").exists() else None)
    for tier, group in zip(Processor(read_dumps(folder)).tiers, cpu["core_groups"], strict=True):
        assert [core.cpu for core in tier] == group["cpus"]
        assert {(c.implementer, c.part, c.design, c.max_khz / 1000, c.core_class) for c in tier} == {
            (group["implementer"], group["part"], design_name(group["design"]), group["max_mhz"], group["core_class"])
        }
    assert [(d.name, d.cpus, d.max_khz / 1000, d.governor or "<unreadable>") for d in record.clock_domains] == [
        (d["policy"], d["cpus"], d["max_mhz"], d["governor"]) for d in cpu["clock_domains"]
    ]


def test_temperatures(folder):
    record, facts, expected = built(folder)
    assert [facts["battery_c"], facts["thermal_status"]] == [expected["battery_temp_c"], expected["thermal"]["status"]]
    found = {each.name: {"c": each.celsius, "type": each.type, "status": each.status} for each in record.temperatures}
    assert found == {name: sensor for name, sensor in expected["thermal"]["current"].items() if sensor["c"] > 0}


@pytest.mark.parametrize("name", ["galaxy-s25-ultra", "galaxy-tab-s11", "pixel-10"])
def test_the_registry_agrees_with_the_dumps(phones, name):
    _, facts, _ = built(phones / name)
    (phone,) = find_phones(name)
    for field in ("name", "android", "soc", "soc_name", "topology", "max_mhz"):
        assert getattr(phone, field) == facts[field]
    assert phone.mem_total_bytes == pytest.approx(facts["mem_total_kib"] * 1024, abs=0.005 * 2**30)


def test_only_phones_count_as_phones(phones):
    whole = [folder for folder in dump_folders(phones) if "partial" not in folder.relative_to(phones).parts]
    assert [folder.name for folder in whole] == list(PHONES)


def test_every_older_cpuinfo(phones):
    files = sorted(phones.glob("pytorch-cpuinfo/cpuinfo/*.log"))
    assert len(files) == 49
    for file in files:
        text = file.read_bytes().decode()
        found = parse_cpuinfo(text)
        assert len(found.cores) == sum(line.startswith("processor") for line in text.splitlines()), file.name
        assert found.features, file.name
        assert bool(found.hardware) == ("Hardware" in text), file.name
        assert found.unplaced or all(core.design for core in device_record({"cpuinfo": text}).cores), file.name


def test_the_other_dumps(phones):
    def text(name):
        return (phones / "extra" / name).read_text()

    heat = parse_thermalservice(text("galaxy-s24-ultra.thermalservice.txt"))
    assert heat.status == 1
    assert hottest(heat.sensors, SKIN) == 37.0
    assert len(heat.sensors) == 5
    assert parse_gles(text("pixel-11.surfaceflinger_gles.excerpt.txt")) is None
    memory = parse_process_meminfo(text("dumpsys_meminfo_pid.txt"))
    assert memory == {"pss_kib": 337790, "rss_kib": 421296}


@pytest.mark.parametrize(
    "name",
    [
        "galaxy-a14-5g",
        "galaxy-a17",
        "galaxy-a73",
        "galaxy-tab-a9",
        "galaxy-tab-s9",
        "redmi-note-13",
        "xiaomi-12",
        "xiaomi-13",
    ],
)
def test_the_partial_dumps(phones, name):
    _, facts, expected = built(phones / "partial" / name)
    if "thermal_status_printed" in expected:
        expected["thermal_status"] = None
    for fact in {"thermal_status", "skin_c", "battery_c", "soc_c", "topology", "tiers", "max_mhz"} & expected.keys():
        assert facts[fact] == expected[fact], fact
