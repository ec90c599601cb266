"""Energy and the checkup, on the stand-in phone over real adb."""

import json
import shutil
import subprocess
import time

import pytest

from execubench.analysis import sustained
from execubench.devices.adb.device import AdbDevice
from execubench.devices.base import NoMeterError
from execubench.engines.aar.build import WITNESS, ensure_bionic
from execubench.harness import metering
from tests.stand_in.phone import COOL, attached_phone
from tests.support import TINY, skip
from tests.support.local_runs import cells_of
from tests.support.phone_dumps import SERIAL
from tests.support.runner_forms import ANDROID_RUNTIME, aar_engine, why_missing

pytestmark = pytest.mark.slow

ON_BATTERY = COOL["battery"].replace("powered: true", "powered: false\n  Charge counter: 3200000")
RAILS = "PowerStatsService dumpsys: available Channels\nChannelId: 0, ChannelName: S2M_VDD_CPUCL2"


@pytest.fixture
def metrics_of_a_job(store, monkeypatch):
    monkeypatch.setattr(sustained, "MAX_OTHER_CORES", 64)  # Other tests run meanwhile.
    monkeypatch.setattr(metering, "MIN_WINDOW_S", 5)
    monkeypatch.setattr(metering, "PERIOD_S", 0.2)

    def run(idle_s=5):
        monkeypatch.setattr(metering, "idle_seconds", lambda job_s: idle_s)
        (cell,) = cells_of(store, TINY, [{"name": "sustained", "minutes": 0.12}], devices="adb", engine="builtin")
        return cell.metrics

    return run


def test_a_cabled_phone_with_rails_is_read_through_perfetto(phone, metrics_of_a_job):
    phone.set("powerstats", RAILS)
    metrics = metrics_of_a_job(idle_s=7)
    power, above_idle = metrics["power_mw"], metrics["power_above_idle_mw"]
    assert power.source == "the rails S2M_VDD_CPUCL2, VSYS_PWR_DISPLAY", power.reason
    assert power.value - above_idle.value == pytest.approx(500, rel=0.05)
    assert 300 < above_idle.value < 3200
    assert "on a charger" in metrics["battery_share"].reason
    assert phone.leftovers() == []


def test_a_dark_phone_on_its_battery_is_read_and_let_sleep_again(phone, metrics_of_a_job):
    phone.set("battery", ON_BATTERY)
    phone.set("gauge", "yes")
    phone.power("Asleep", powered=False)
    metrics = metrics_of_a_job()
    power = metrics["power_mw"]
    assert (power.scope, power.source) == ("battery", "the battery's current, from batteryproperties"), power.reason
    assert 1000 < power.value < 805 * 4.1
    assert 0 < metrics["battery_share"].value < 0.001
    assert phone.leftovers() == []


def test_what_is_changed_for_the_meter_is_undone(phone, monkeypatch):
    def meter(is_rented=False):
        return AdbDevice().energy_meter(time.monotonic_ns, is_rented)

    def refusal(**settings):
        with pytest.raises(NoMeterError) as caught, meter(**settings):
            pass
        assert phone.leftovers() == []
        return str(caught.value)

    phone.set("gauge", "yes")
    assert "use adb over Wi-Fi" in refusal()
    phone.set("obeys_suspend", "yes")
    assert "Device Farm keeps it on a charger" in refusal(is_rented=True)
    with meter() as opened:
        assert phone.state("suspended")
        assert phone.state("screen_off_timeout")
        assert opened.read()["is_powered"] is False
    assert phone.leftovers() == []
    phone.set("getprop", COOL["getprop"] + "[ro.product.manufacturer]: [OnePlus]")
    assert "two cells" in refusal()
    monkeypatch.setenv("EXECUBENCH_BATTERY_CELLS", "2")
    with meter() as opened:
        assert opened.meter.cells == 2
    phone.set("battery", ON_BATTERY.replace("  status", "  (UPDATES STOPPED -- use 'reset' to restart)\n  status"))
    assert "frozen" in refusal()


@pytest.fixture
def bionic():
    """It is built before the test enters a namespace with no network."""
    if reason := why_missing("aar"):
        skip(reason)
    engine = aar_engine()
    return ensure_bionic([file for file in engine.binary.hashes if file.name in (*engine.libraries, "runner", WITNESS)])


def test_the_checkup_passes_and_then_names_each_thing_that_is_taken_away(bionic, plain_cli, request):
    def checkup(code):
        printed = plain_cli("checkup", "--aar", ANDROID_RUNTIME, code=code, forked=False).stdout
        text = (plain_cli.folder / "checkup.json").read_text()
        assert not any(each in text + printed for each in (SERIAL, phone.serial, str(plain_cli.folder), "unit-"))
        assert phone.leftovers() == []
        return {each["check"]: each for each in json.loads(text)["findings"]}

    def faults(found):
        return {name for name, each in found.items() if each["state"] == "fails"}

    dumps = {name: text.replace("arm64-v8a,armeabi-v7a", "x86_64") for name, text in COOL.items()}
    with attached_phone(request.getfixturevalue("lab"), dumps=dumps) as phone:
        system = shutil.copytree(bionic, phone.root / "system/lib64")
        subprocess.run(["chmod", "-R", "a+rX", system], check=True, timeout=30)
        (system / "libvulkan.so").symlink_to("/usr/lib/x86_64-linux-gnu/libvulkan.so.1")
        whole = checkup(code=0)
        for name in (
            "engine aar",
            "engine builtin",
            "aar beside builtin",
            "GPU",
            "cost of sampling",
            "undoing when cut off",
        ):
            assert whole[name]["state"] == "works"

        (system / "libvulkan.so").unlink()
        phone.set("thermalservice", "")
        found = checkup(code=3)
        assert faults(found) == {"GPU", "thermal status", "skin temperature"}
        assert "Vulkan" in found["GPU"]["detail"]

        shutil.rmtree(system)
        found = checkup(code=3)
        assert faults(found) == {"engine aar", "thermal status", "skin temperature"}
        assert found["fingerprint"]["state"] == "works"
        assert found.keys() == whole.keys()
