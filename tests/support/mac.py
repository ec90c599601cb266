"""A stand-in for macOS's libSystem and tools. Offsets are xnu's, and the tools' output is in their own form."""

import ctypes
import struct
from types import SimpleNamespace

from execubench.common import macos

PHYS_FOOTPRINT = 72
LIFETIME_MAX_PHYS_FOOTPRINT = 240
OUTPUT = {
    "-n machdep.cpu.brand_string": "Apple M4\n",
    "-n hw.model": "Mac16,1\n",
    "-n hw.perflevel0.physicalcpu": "1\n",
    "-n hw.perflevel1.physicalcpu": "6\n",
    "-g batt": "Now drawing from 'Battery Power'\n -InternalBattery-0 (id=1)\t80%; discharging; present: true\n",
    "-g": "System-wide power settings:\nCurrently in use:\n standby              1\n lowpowermode         1\n",
}


def pretend_to_be_a_mac(monkeypatch, footprint_mib=100, peak_mib=200, pressure=0):
    def proc_pid_rusage(pid, flavor, buffer):
        for offset, mib in ((PHYS_FOOTPRINT, footprint_mib), (LIFETIME_MAX_PHYS_FOOTPRINT, peak_mib)):
            ctypes.memmove(ctypes.addressof(buffer.contents) + offset, struct.pack("<Q", mib * 2**20), 8)
        return 0 if flavor == 4 else -1

    def notify_get_state(token, state):
        state.contents.value = pressure
        return 0

    def gethostuuid(uuid, timeout):
        uuid.raw = bytes(range(16))
        return 0

    system = SimpleNamespace(
        proc_pid_rusage=proc_pid_rusage,
        notify_register_check=lambda name, token: int(name != b"com.apple.system.thermalpressurelevel"),
        notify_get_state=notify_get_state,
        notify_cancel=lambda token: 0,
        gethostuuid=gethostuuid,
    )
    monkeypatch.setattr(macos, "is_here", lambda: True)
    monkeypatch.setattr(macos, "_system", lambda: system)
    monkeypatch.setattr(macos, "_output", lambda program, *words: OUTPUT.get(" ".join(words), ""))
