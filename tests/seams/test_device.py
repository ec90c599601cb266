"""What every form of the device seam must do."""

import hashlib
import os
import socket
import time
from pathlib import Path

import pytest

from execubench.common.hashing import sha256_file
from execubench.devices.base import DeviceError, DeviceTimeoutError, Watched, command
from execubench.devices.registry import open_device
from execubench.errors import ExecubenchError
from execubench.schemas.sample import SampleRecord
from tests.support import wait_for

ODD_NAMES = ["a b.pte", 'it\'s "q".pte', "$(touch ran)`touch ran`.pte", "-rf; touch ran", "comma,0644", "é*?[x]\\n"]


@pytest.fixture(params=["host", pytest.param("adb", marks=pytest.mark.integration)])
def device(request, monkeypatch, tmp_path):
    monkeypatch.setenv("EXECUBENCH_UNIT_SALT", "salt")
    if request.param == "adb":
        request.getfixturevalue("phone")
    return open_device(request.param)


def is_alive(device, pid):
    state = device.run(f"cat /proc/{pid}/stat").stdout
    return bool(state) and " Z " not in state


def test_a_command_gives_its_code_and_both_outputs(device):
    ended = device.run("echo out; echo err >&2; exit 7")
    assert ended.code == 7
    assert ended.stdout == "out\n"
    assert ended.stderr == "err\n"
    assert device.run("no-such-program").code == 127
    assert device.run("kill -9 $$").code == 137
    assert device.run("cat", timeout_s=20).code == 0


def test_large_input_and_output_pass_whole(device):
    data = os.urandom(30_000).hex().encode()
    with device.stream("sha256sum; seq 100000") as stream:
        stream.write(data)
        lines = stream.finish(60).stdout.splitlines()
    assert lines[0].split()[0] == hashlib.sha256(data).hexdigest()
    assert lines[1:] == [str(number) for number in range(1, 100_001)]


def test_the_deadline_holds_for_a_command_that_keeps_printing(device):
    with pytest.raises(DeviceTimeoutError, match=r"within 0\.5 s"):
        device.run("while true; do echo more; sleep 0.05; done", timeout_s=0.5)


def test_leaving_a_stream_ends_all_that_it_started(device):
    with device.stream("sleep 300 & echo $!; read line; echo got $line; wait") as stream:
        child = int(stream.read_until(b"\n", 30))
        stream.write(b"this\n")
        assert stream.read_until(b"\n", 30) == "got this"
        assert is_alive(device, child)
    wait_for(lambda: not is_alive(device, child) and not is_alive(device, stream.pid), 30)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_name_stays_a_name(device, tmp_path, name):
    (file := tmp_path / name).write_bytes(data := os.urandom(200_000))
    sha256 = hashlib.sha256(data).hexdigest()
    with device.scratch() as folder:
        there = device.stage(file, sha256, f"{folder}/new folder/{name}")
        assert device.run(f"cd {folder} && {command('sha256sum')} < {command(there)}").stdout.startswith(sha256)
        device.pull(there, tmp_path / "back")
        assert device.run(f"ls {folder}; ls ran").stdout == "new folder\n"
    assert (tmp_path / "back").read_bytes() == data
    assert device.run(f"[ -e {folder} ]").code == 1


def test_a_failed_transfer_says_why_and_leaves_nothing(device, tmp_path):
    with pytest.raises(DeviceError, match="No such file"):
        device.pull("/no/such/file", tmp_path / "pulled")
    assert list(tmp_path.iterdir()) == []
    (file := tmp_path / "file").write_bytes(bytes(3_000_000))
    with pytest.raises(DeviceError, match=r"No such file|Permission|Read-only"):
        device.push(file, "/proc/folder/file")


def test_a_file_that_changed_after_planning_is_not_staged(device, tmp_path):
    (file := tmp_path / "model.pte").write_text("new")
    with pytest.raises(ExecubenchError, match="has changed"):
        device.stage(file, hashlib.sha256(b"old").hexdigest())


def test_programs_are_staged_to_run_and_a_changed_copy_is_replaced(device, tmp_path):
    (program := tmp_path / "it's mine").write_text("#!/bin/sh\necho ran\n")
    hashes = {program: sha256_file(program)}
    staged = command(f"{device.stage_programs(hashes)}/{program.name}")
    device.run(f"echo changed > {staged}")
    assert device.hashes_in(device.stage_programs(hashes)) == {program.name: hashes[program]}
    assert device.run(staged).stdout == "ran\n"


def test_a_forward_leads_to_the_port(device):
    # The stand-in shares the test's loopback.
    with socket.create_server(("127.0.0.1", 0)) as server, device.forward(server.getsockname()[1]) as port:
        server.settimeout(30)
        with socket.create_connection(("127.0.0.1", port), 30) as client, server.accept()[0] as accepted:
            client.sendall(b"ping")
            assert accepted.recv(4) == b"ping"


def test_a_probe_gives_the_same_identity_twice_and_keeps_its_dumps(device, tmp_path):
    first = device.probe(tmp_path / "probe")
    second = device.probe()
    assert first.id == second.id
    assert first.unit == second.unit
    assert first.unit
    for fact in first.facts.values():
        if fact.provenance == "reported":
            assert list((tmp_path / "probe").glob(f"{Path(fact.source.split(':')[0]).stem}.*")), fact


def test_sensors_read_the_watched_process_and_explain_what_is_missing(device):
    with device.stream("exec sleep 300") as stream, device.sensors(Watched(lambda: stream.pid)) as sensors:
        time.sleep(0.2)
        sample = SampleRecord(t_ns=0, trigger="tick", **(sensors.heat() | sensors.pss() | sensors.memory_and_clocks()))
    assert 0 < sample.pss_kib <= sample.rss_kib <= sample.hwm_kib < 50_000
    for name in ("clocks", "thermal_status", "battery_c", "skin_c", "soc_c"):
        assert (getattr(sample, name) is None) == (name in sensors.missing), name
