"""One stand-in phone: its files, and what a test can do to it."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import execubench
from execubench.common.locations import packaged
from execubench.engines.builtin.build import ensure_runner
from execubench.environments import pinned_version
from tests.stand_in.boot import SHELL
from tests.stand_in.lab import LIBRARIES, PROGRAMS, TOOLS, is_listening, running
from tests.support import TINY, wait_for
from tests.support.phone_dumps import DUMPS, SERIAL, thermal_dump

HERE = Path(__file__).parent
LLAMA_MAIN = HERE / "runners/llama_main"
RUNNERS = HERE / "runners"
APKS = HERE.parent / "fixtures/apk"
PACKAGE = "org.experimentalmachines.execuserve"
CPUS = "sys/devices/system/cpu"
STATE = "data/stand-in"
COOL = {**DUMPS, "thermalservice": thermal_dump(("big", 0, 41.5), ("back", 3, 33.0), status=0)}
FOLDERS = ("bin", "dev/pts", "proc", "system/bin", "vendor/lib64")
TRACES = "data/misc/perfetto-traces"
WRITABLE = ("data/local/tmp", "data/app", STATE, "sdcard", TRACES)
CHANGES = ("whitelist", "fixed_performance", "wake_lock", "screen_off_timeout", "suspended")
LINKS = {"lib": "usr/lib", "lib64": "usr/lib64", "bin/sh": "/opt/adb/bin/mksh", "dev/ptmx": "pts/ptmx"}


class Phone:
    def __init__(self, lab, root, port):
        self.lab = lab
        self.root = root
        self.serial = f"127.0.0.1:{port}"

    def plug_in(self):
        self.lab.adb("connect", self.serial)
        wait_for(lambda: self.lab.adb("-s", self.serial, "get-state").strip() == "device", 30)

    def unplug(self):
        self.lab.adb("disconnect", self.serial)

    def shell(self, command):
        return self.lab.adb("-s", self.serial, "shell", command)

    def write(self, path, text):
        """All at once, as the kernel's files change."""
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft := file.with_name(".draft")).write_text(text)
        os.chown(draft, SHELL, SHELL)
        draft.replace(file)

    def state(self, name):
        return file.read_text().strip() if (file := self.root / STATE / name).exists() else ""

    def set(self, name, value):
        self.write(f"{STATE}/{name}", f"{value}\n")

    def heat(self, status, skin_c):
        self.set("thermalservice", thermal_dump(("big", 0, skin_c + 20), ("back", 3, skin_c), status=status))

    def power(self, wakefulness, powered):
        state = f"  mWakefulness={wakefulness}\n  mWakefulnessChanging=false\n  mIsPowered={str(powered).lower()}"
        self.set("power", f"POWER MANAGER (dumpsys power)\n\nPower Manager State:\n  mDirty=0x0\n{state}")

    def cap(self, policy, khz):
        for name in ("scaling_max_freq", "scaling_cur_freq"):
            self.write(f"{CPUS}/cpufreq/policy{policy}/{name}", f"{khz}\n")

    def leftovers(self):
        """All that a job may not leave behind. Staged models stay, so that they need no second push."""
        found = [line for line in self.shell("exec ps -A -o UID,ARGS").splitlines() if line.split()[0] == str(SHELL)]
        found = [line for line in found if line.split()[1] not in ("adbd", "ps")]
        found += self.shell("cd /data/local/tmp/execubench && ls -d scratch-* undo/*").split()
        found += self.lab.adb("forward", "--list").split()
        return found + [name for name in CHANGES if self.state(name)] + list((self.root / TRACES).iterdir())


@contextmanager
def attached_phone(lab, runtime=None, dumps=COOL, storage_mib=None, noexec=False):
    """Only inside the lab. Its llama_main needs a ``runtime``."""
    lab.adb("version")
    with tempfile.TemporaryDirectory(dir=lab.folder) as root:
        phone = Phone(lab, Path(root), port := next(lab.ports))
        _lay_out(phone)
        _fill(phone, dumps)
        settings = {
            "root": root,
            "storage_mib": storage_mib,
            "noexec": noexec,
            "shared": _shared_folders(runtime),
            "adbd": f"/opt/adb/{PROGRAMS}/adbd",
            "environment": {
                "PATH": "/system/bin",
                "ADBD_PORT": str(port),
                "LD_LIBRARY_PATH": ":".join(f"/opt/adb/{each}" for each in LIBRARIES),
            },
        }
        boot = ["unshare", "-mpf", "--kill-child", sys.executable, "-I", HERE / "boot.py", json.dumps(settings)]
        with running(boot, log := lab.folder / f"phone-{port}.log", {"PATH": os.environ["PATH"]}) as process:
            wait_for(lambda: is_listening(port) or process.poll() is not None, 30)
            assert process.poll() is None, log.read_text()
            try:
                phone.plug_in()
                yield phone
            finally:
                phone.unplug()
        wait_for(lambda: not is_listening(port), 30)


def _shared_folders(runtime):
    folders = {
        "usr": "/usr",
        "opt/adb": str(TOOLS),
        "opt/python": sys.base_prefix,
        "opt/packages": sysconfig.get_path("purelib"),
        "opt/checkout/schemas": str(packaged("schemas")),
        "opt/runner": str(ensure_runner(pinned_version(None), "x86_64").program.parent),
        "opt/code/execubench": str(Path(execubench.__file__).parent),
        "opt/code/inside": str(HERE / "inside"),
        "opt/family": str(TINY.parent),
    }
    if runtime:
        folders["opt/runtime"] = str(next(runtime.python.parents[1].glob("lib/python*/site-packages")))
    return folders


def _lay_out(phone):
    root = phone.root
    root.chmod(0o755)
    for folder in FOLDERS + WRITABLE:
        (root / folder).mkdir(parents=True)
    for folder in WRITABLE:
        os.chown(root / folder, SHELL, SHELL)
    toys = subprocess.check_output([TOOLS / "bin/toybox"], text=True, timeout=30).split()
    links = {f"system/bin/{name}": "/opt/adb/bin/toybox" for name in toys} | {"system/bin/sh": LINKS["bin/sh"]}
    for name, target in (links | LINKS).items():
        (root / name).symlink_to(target)
    for shim in (HERE / "bin").iterdir():
        phone.write(f"system/bin/{shim.name}", shim.read_text())
        (root / "system/bin" / shim.name).chmod(0o755)
    phone.write("etc/passwd", f"shell:x:{SHELL}:{SHELL}::/:/bin/sh\n")
    phone.write("etc/group", f"shell:x:{SHELL}:\n")
    phone.write("etc/hosts", "127.0.0.1 localhost\n")


def _fill(phone, dumps):
    for name, text in dumps.items():
        phone.set(name, text.rstrip("\n"))
    phone.power(wakefulness="Awake", powered=True)
    # XNNPACK has to see the processor that it really runs on.
    chip = "".join(re.findall(r"^Hardware.*\n", dumps.get("cpuinfo", ""), re.MULTILINE))
    phone.set("cpuinfo", f"{Path('/proc/cpuinfo').read_text()}{chip}Serial\t\t: {SERIAL}")
    for name in ("possible", "present", "online", "kernel_max"):
        phone.write(f"{CPUS}/{name}", Path("/", CPUS, name).read_text())
    for dump, parent in (("cpus", CPUS), ("cpufreq_policies", f"{CPUS}/cpufreq")):
        for section in dumps.get(dump, "").split("== ")[1:]:
            folder = f"{parent}/{Path(section.splitlines()[0]).name}"
            files = dict(re.findall(r"^([\w/]+)=([^<\n].*)$", section, re.MULTILINE))
            if top := files.get("cpuinfo_max_freq"):
                files = {"scaling_cur_freq": top, "scaling_max_freq": top, "scaling_min_freq": 300000} | files
            for name, value in files.items():
                phone.write(f"{folder}/{name}", f"{value}\n")
    for zone, kind, value in re.findall(r"^(thermal_zone\d+) (\S+) (\S+)$", dumps.get("thermal_zones", ""), re.M):
        phone.write(f"sys/class/thermal/{zone}/type", f"{kind}\n")
        phone.write(f"sys/class/thermal/{zone}/temp", f"{value}\n")
    for name in ["libc.so", *re.findall(r"[\w.+-]+\.so$", dumps.get("npu_libs", ""), re.MULTILINE)]:
        phone.write(f"vendor/lib64/{name}", "")
