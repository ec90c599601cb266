"""Macs and Arm Linux boards, of which none is at hand."""

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from execubench.common import macos
from execubench.common.child import child
from execubench.common.launch import PROGRAM
from execubench.common.locations import cache_dir
from execubench.devices import host
from execubench.devices.base import Watched
from execubench.devices.host import Host, HostSensors
from execubench.engines.runners.binary import Binary
from execubench.environments import ensure_runtime
from execubench.errors import ExecubenchError
from execubench.isolated.native import kernel_libraries
from execubench.store.workers import this_machine
from tests.support.mac import pretend_to_be_a_mac


def test_the_resource_usage_is_laid_out_as_apples_headers_say(runners, tmp_path):
    usage = macos.ResourceUsage
    claims = [
        f"sizeof(struct rusage_info_v4) == {ctypes.sizeof(usage)}",
        f"RUSAGE_INFO_V4 == {macos.RUSAGE_INFO_V4}",
        *(
            f"offsetof(struct rusage_info_v4, {name}) == {getattr(usage, name).offset}"
            for name, _ in usage._fields_
            if name.startswith("ri_")
        ),
    ]
    source = "#include <stddef.h>\n#include <libproc.h>\n" + "".join(
        f'_Static_assert({each}, "");\n' for each in claims
    )
    (tmp_path / "layout.c").write_text(source)
    zig = next(cache_dir("environments").glob("runner-build-*/lib/*/site-packages/ziglang/zig"))
    subprocess.run([zig, "cc", "-target", "aarch64-macos", "-c", "layout.c"], cwd=tmp_path, check=True, timeout=120)


def test_a_mac_gives_its_footprint_and_thermal_pressure(monkeypatch, tmp_path):
    pretend_to_be_a_mac(monkeypatch, footprint_mib=900, peak_mib=1100, pressure=2)
    sensors = HostSensors(Watched(os.getpid), tmp_path)
    memory = sensors.memory_and_clocks()
    assert memory["footprint_kib"] == 900 * 1024
    assert memory["peak_footprint_kib"] == 1100 * 1024
    assert sensors.heat() == {"thermal_status": 2}
    assert Host().footprint_kib(os.getpid()) == 900 * 1024


def test_a_mac_is_known_by_its_chip_and_not_by_its_host_name(monkeypatch):
    pretend_to_be_a_mac(monkeypatch)
    first = Host().probe()
    machine = this_machine.__wrapped__()
    monkeypatch.setattr(platform, "node", lambda: "on-another-network")
    assert Host().probe().unit == first.unit
    assert this_machine.__wrapped__() == machine
    assert first.model == "Apple M4"
    assert first.facts["efficiency_cores"].value == 6
    assert host.default_threads() == 1


def test_an_arm_board_is_named_by_its_cores_and_uses_the_fast_ones(monkeypatch, tmp_path):
    parts = ["0xd05"] * 4 + ["0xd0b"] * 2
    blocks = [f"processor\t: {n}\nCPU implementer\t: 0x41\nCPU part\t: {part}\n\n" for n, part in enumerate(parts)]
    (tmp_path / "cpuinfo").write_text("".join(blocks))
    monkeypatch.setattr(host, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(host, "usable_cpus", lambda: 6)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
    assert Host().probe().model == "4 x Cortex-A55 + 2 x Cortex-A76"
    assert host.default_threads() == 2


def test_a_macs_libraries_go_with_a_runner_and_count_in_its_hash(tmp_path):
    for name in ("runner", "libexecutorch.dylib", "mlx.metallib", "notes.txt"):
        (tmp_path / name).write_text(name)
    binary = Binary.read(tmp_path / "runner")
    assert [file.name for file in binary.hashes] == ["runner", "libexecutorch.dylib", "mlx.metallib"]
    mac = SimpleNamespace(system="darwin", stage_programs=lambda hashes: "/staged")
    assert binary.install(mac).startswith("export DYLD_LIBRARY_PATH=/staged ")


def test_the_torchao_kernels_of_a_macs_wheel_are_loaded(tmp_path):
    (tmp_path / "lib").mkdir()
    for name in ("libexecutorch.dylib", "libexecutorch_kernels_torchao.dylib"):
        (tmp_path / "lib" / name).touch()
    assert [file.name for file in kernel_libraries(tmp_path)] == ["libexecutorch_kernels_torchao.dylib"]


def test_a_group_that_has_just_died_may_refuse_a_signal(monkeypatch):
    def refuse(pid, number, killpg=os.killpg):
        killpg(pid, number)
        raise PermissionError

    monkeypatch.setattr(os, "killpg", refuse)
    with child(Path(sys.executable), PROGRAM, ["sleep", "60"]) as process:
        pass
    assert process.returncode is not None


@pytest.mark.parametrize(("release", "machine"), [("13.6.1", "arm64"), ("15.1", "x86_64")])
def test_a_mac_for_which_there_is_no_wheel_is_told_so(monkeypatch, release, machine):
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, ("", "", ""), machine))
    with pytest.raises(ExecubenchError, match="macOS 14 or later on Apple silicon"):
        ensure_runtime()
