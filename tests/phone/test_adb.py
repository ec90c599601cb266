"""Finding, probing and filling a phone, over real adb."""

import json
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager

import pytest

from execubench.common.hashing import sha256_file
from execubench.devices.adb.device import AdbDevice
from execubench.devices.adb.link import attached
from execubench.devices.android.probe import device_record, read_dumps
from execubench.devices.base import DeviceError, DeviceLostError, Watched
from tests.stand_in.phone import APKS, COOL, PACKAGE, attached_phone
from tests.support import TINY, Cli, states, wait_for
from tests.support.phone_dumps import SERIAL


@pytest.fixture
def plain_cli(lab, tmp_path):
    return Cli(tmp_path)


@contextmanager
def phone_that_asks_for_a_key(lab):
    """It speaks just enough of adbd's protocol never to accept this computer."""

    def challenge():
        with server.accept()[0] as wire:
            while header := wire.recv(24, socket.MSG_WAITALL):
                _, kind, _, length, _, _ = struct.unpack("<4s5I", header)
                wire.recv(length, socket.MSG_WAITALL)
                if kind != 3:  # After the public key, a phone waits for its user.
                    wire.sendall(struct.pack("<4s5I", b"AUTH", 1, 0, 20, 0, 0xB7ABAABE) + bytes(20))

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=challenge, daemon=True).start()
        lab.adb("connect", address := f"127.0.0.1:{server.getsockname()[1]}")
        try:
            yield
        finally:
            lab.adb("disconnect", address)


def test_no_phone_is_an_error_only_when_one_is_asked_for(plain_cli):
    assert "No phone is attached" in plain_cli("devices", "probe", code=1).stderr
    assert "No phone is attached" in plain_cli("doctor", "--device", "adb", code=1).stderr
    checks = {each["check"]: each["state"] for each in plain_cli.json("doctor")["checks"]}
    assert checks["runtime"] == "ok"
    assert checks["Hub"] == "note"
    assert checks["phone"] == "note"


def test_several_phones_are_listed_by_names_that_choose_one(plain_cli, lab, runtime, phone):
    with attached_phone(lab, runtime, COOL | {"getprop": COOL["getprop"].replace("Acme One", "Acme Two")}) as second:
        said = plain_cli("devices", "probe", code=1).stderr
        assert "Several phones" in said
        assert "127.0.0.1" not in said
        names = [word for word in said.split() if word.startswith("adb:unit-")]
        found = [plain_cli.json("devices", "probe", "--device", name) for name in (*names, f"ADB:{second.serial}")]
        assert sorted(each["devices"][0]["model"][-3:] for each in found) == ["One", "Two", "Two"]
    assert "not attached" in plain_cli("devices", "probe", "--device", f"adb:{SERIAL}", code=1).stderr


def test_an_unauthorized_phone_is_named_for_what_it_is(plain_cli, lab):
    with phone_that_asks_for_a_key(lab):
        assert "accept the prompt" in plain_cli("devices", "probe", code=1).stderr
        assert "accept the prompt" in plain_cli("doctor", code=1).stderr


def test_a_phone_whose_adbd_dies_is_lost_and_then_offline(lab, phone):
    device = AdbDevice()
    with pytest.raises(DeviceLostError, match="disconnected"):
        device.run("echo half; kill -9 $(pidof adbd); sleep 30")
    wait_for(lambda: "offline" in lab.adb("devices"), 30)
    with pytest.raises(DeviceError, match="offline"):
        AdbDevice()


def test_a_32_bit_system_is_refused(phone_cli, lab, runtime):
    with attached_phone(lab, runtime, COOL | {"getprop": COOL["getprop"].replace("arm64-v8a,", "")}):
        assert "32-bit system" in phone_cli("run", "--model", TINY, "--device", "adb", code=1).stderr


def test_a_full_disk_is_named_before_the_push_and_after_a_refusal(lab, runtime, tmp_path):
    (file := tmp_path / "big.pte").write_bytes(bytes(3 * 2**20))
    with attached_phone(lab, runtime, storage_mib=2):
        device = AdbDevice()
        with pytest.raises(DeviceError, match=r"storage is full.*devices clean"):
            device.stage(file, sha256_file(file))
        with pytest.raises(DeviceError, match="No space"):
            device.push(file, "/data/local/tmp/big.pte")


def test_a_file_is_pushed_again_only_if_its_hash_is_wrong(phone, monkeypatch):
    device = AdbDevice()
    pushes = []
    monkeypatch.setattr(device, "push", lambda *both, push=device.push: pushes.append(push(*both)))
    there = phone.root / device.stage(TINY, sha256_file(TINY)).lstrip("/")
    device.stage(TINY, sha256_file(TINY))
    assert len(pushes) == 1
    there.write_bytes(bytes(there.stat().st_size))
    device.stage(TINY, sha256_file(TINY))
    assert len(pushes) == 2
    assert there.read_bytes() == TINY.read_bytes()


def test_the_probe_keeps_no_identifier_and_build_reads_its_dumps(plain_cli, phone):
    probed = plain_cli.json("devices", "probe")
    (record,) = probed["devices"]
    (built,) = plain_cli.json("devices", "build", probed["dumps"])["devices"]
    assert built == record | {"unit": None}
    assert record["kind"] == "stand-in"
    assert record["facts"]["topology"]["value"] == "1+3+4"
    kept = "".join(file.read_text() for file in plain_cli.store.rglob("*.*") if file.is_file())
    assert "Acme G1" in kept
    assert SERIAL not in kept + json.dumps(probed)


@pytest.mark.parametrize("name", ["galaxy-s25-ultra", "galaxy-tab-s11", "lg-stylo-5", "pixel-10"])
def test_the_probe_loses_nothing_of_a_real_phones_dumps(third_party_data, lab, runtime, name):
    dumps = read_dumps(third_party_data / "phones" / name)
    with attached_phone(lab, runtime, dumps):
        probed = AdbDevice().probe()
    direct = device_record(dumps)
    # The kernel, the processor's features and the shell are this machine's.
    for fact in ("soc", "topology", "gpu", "npu_runtimes", "mem_total_kib", "marketed_ram_gb", "skin_c", "battery_c"):
        assert probed.facts[fact].value == direct.facts[fact].value, fact
    assert probed.kind == "stand-in"


def test_each_source_of_a_sample_fails_alone(phone):
    (phone.root / "data/stand-in/thermalservice").unlink()
    hidden = Watched(lambda: 999_999, lambda: {"VmRSS": 2048, "VmHWM": 4096, "key": "secret"})
    with AdbDevice().sensors(hidden) as sensors:
        quick = sensors.memory_and_clocks()
        heat = sensors.heat()
    assert quick["rss_kib"] == 2048
    assert quick["hwm_kib"] == 4096
    assert quick["clocks"][2]["current_khz"] == 3012500
    assert "secret" not in str(quick)
    assert heat["battery_c"] == 31.2
    assert heat["soc_c"] == 45
    assert {"thermal_status", "skin_c"} <= sensors.missing.keys()


def test_doctor_sees_the_app_and_clean_takes_only_our_files(plain_cli, phone):
    phone.lab.adb("push", APKS / "newer.apk", "/data/local/tmp/execubench/app.apk")
    models = f"/sdcard/Android/data/{PACKAGE}/files/models"
    phone.shell(f"pm install /data/local/tmp/execubench/app.apk; mkdir -p {models}")
    phone.shell(f"cd {models}; touch mine.pte my-execubench-notes.pte a-execubench-0123abcd.{{pte,tokenizer.json}}")
    phone.heat(status=0, skin_c=38)
    said = plain_cli("doctor", "--device", "adb").stdout
    assert "ExecuServe 0.1.2 (77), on ExecuTorch 1.6.0" in said
    assert "will wait for it to cool" in said
    assert "Freed" in plain_cli("devices", "clean").stdout
    assert phone.shell(f"ls /data/local/tmp; ls {models}").split() == ["mine.pte", "my-execubench-notes.pte"]


def test_a_model_that_cannot_fit_is_skipped_unless_forced(phone_cli, lab, runtime):
    run = [
        "run",
        "--model",
        TINY,
        "--workload",
        "smoke",
        "--device",
        "adb",
        "--apk",
        APKS / "released.apk",
        "--dry-run",
    ]
    with attached_phone(lab, runtime, COOL | {"meminfo": "MemTotal: 470000 kB"}):
        (job,) = phone_cli.json(*run)["jobs"]
        assert job["state"] == "not_applicable"
        assert "predicted not to fit" in job["reason"]
        assert states(phone_cli.json(*run, "--force-fit")) == ["planned"]
        judged = phone_cli.json("inspect", TINY, "--device", "adb", "--device", "Pixel 10")["devices"]
    assert [each["verdict"] for each in judged] == ["does not fit", "fits"]


def test_a_wireless_serial_may_hold_a_space(monkeypatch):
    serial = "adb-R5CX-AbCdEf (2)._adb-tls-connect._tcp"
    listings = {
        b"host:devices": f"{serial}\tdevice\nother\tno permissions (missing udev rules?)\n",
        b"host:devices-l": f"{serial} device product:a model:Acme_One device:a transport_id:1\nother no permissions\n",
    }

    class Listing(socketserver.StreamRequestHandler):
        def handle(self):
            listing = listings[self.rfile.read(int(self.rfile.read(4), 16))].encode()
            self.wfile.write(b"OKAY%04x%b" % (len(listing), listing))

    with socketserver.TCPServer(("127.0.0.1", 0), Listing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(server.server_address[1]))
        wireless, other = attached("salt")
        server.shutdown()
    assert wireless.serial == serial
    assert wireless.problem is None
    assert wireless.model == "Acme_One"
    assert "udev" in other.problem
