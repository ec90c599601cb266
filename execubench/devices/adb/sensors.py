"""A phone's sensors, through shells that stay open for the whole job and answer a line with a reading.

The harness keeps the time, so the phone needs no timer, and a reading of memory and clocks starts no process there.
`dumpsys` can take longer than a sample's period, so it has a second shell. Where adb does not pass a shell's input on,
as is reported of Device Farm, each reading is a command of its own.
"""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from execubench.devices.android.parsing import pairs, sections, short_lines
from execubench.devices.android.readings import KEEP, parse_readings
from execubench.devices.base import Device, DeviceError, Stream, Watched
from execubench.devices.procfs import MEMORY_KEYS, PROCESSOR_FIELDS
from execubench.errors import ExecubenchError

END = "== end of the reading"
ANSWER_TIMEOUT_S = 20
REOPEN_AFTER_S = 5
# Written for mksh, whose arithmetic has 32 bits: it only copies text.
FUNCTIONS = f"""exec 2>/dev/null
show() {{ v=; IFS= read -rN-1 v <$2; print -r -- "== $1
$v"; }}
answer() {{
  case $what in
  quick)
    show status /proc/$pid/status
    out="== clocks"
    for d in /sys/devices/system/cpu/cpufreq/policy*; do
      out="$out
${{d##*/}}"
      for f in scaling_cur_freq scaling_max_freq cpuinfo_max_freq; do v=; read -r v <$d/$f; out="$out ${{v:--}}"; done
    done
    print -r -- "$out" ;;
  processor)
    out="== schedstat"
    for t in /proc/$pid/task/*; do v=; read -r v <$t/schedstat; out="$out
$v"; done
    out="$out
== own_ticks"
    for p in $PPID $own; do v=; read -r v </proc/$p/stat; out="$out
$v"; done
    print -r -- "$out"
    show stat /proc/stat ;;
  pss) show smaps_rollup /proc/$pid/smaps_rollup ;;
  meminfo) echo "== meminfo"; dumpsys meminfo $pid </dev/null ;;
  heat) for service in thermalservice battery; do echo "
== $service"; dumpsys $service </dev/null; done ;;
  zones)
    echo "== thermal_zones"
    for z in /sys/class/thermal/thermal_zone*; do
      k=; v=; read -r k <$z/type
      case $k in *[Cc][Pp][Uu]*|*[Ss][Kk][Ii][Nn]*) read -r v <$z/temp; print -r -- "${{z##*/}} $k $v" ;; esac
    done ;;
  times) echo "== times"; times ;;
  esac
  echo "
{END}"
}}"""
LOOP = "while read -r what pid own; do answer; done"

# `dumpsys power` is long, and names the apps that hold wake locks, so only these lines leave the phone.
POWER = "dumpsys power | grep -E '^ *m(Wakefulness|IsPowered)='"
# A screen saver lights the screen. An always-on display does not count.
SCREEN = {"Awake": "on", "Dreaming": "on", "Dozing": "off", "Asleep": "off"}
WHY_MISSING = {
    **dict.fromkeys(MEMORY_KEYS.values(), "the phone hides the engine's /proc/PID/status, or no engine was running"),
    **dict.fromkeys(PROCESSOR_FIELDS, "the phone hides /proc/stat or the engine's schedstat, or no engine was running"),
    "pss_kib": "neither smaps_rollup nor `dumpsys meminfo` gave it, or no engine was running after the request",
    "clocks": "the phone has no readable cpufreq policy",
    "thermal_status": "the phone has no thermal service (before Android 10), or one with no sensor, or overrides it",
    "battery_c": "the phone gives no current battery temperature",
    "skin_c": "the phone gives no current skin temperature",
    "soc_c": "the phone gives no current CPU temperature",
}


def screen_in(power: str) -> str | None:
    return SCREEN.get(pairs(short_lines(power), "=").get("mWakefulness", ""))


@dataclass
class SensorShells:
    """All of ours on one phone. Their time, and that of adbd and its ended children, is no other process's load."""

    device: Device
    stay_open: bool
    pids: set[int] = field(default_factory=set)

    def open(self, functions: str = FUNCTIONS) -> "SensorShell":
        return SensorShell(self, functions)


class SensorShell:
    """One that breaks gives no readings, and is opened again a little later."""

    def __init__(self, shells: SensorShells, functions: str) -> None:
        self.failure: str | None = None
        self._shells = shells
        self._functions = functions
        self._stack = ExitStack()
        self._lock = threading.Lock()
        self._stream: Stream | None = None
        self._reopen_at = 0.0

    def ask(self, what: str, pid: int | None = None) -> dict[str, str]:
        """Return the text of each source."""
        with self._lock:
            if self._stream is None and time.monotonic() < self._reopen_at:
                return {}
            try:
                answer = self._answer(what, pid or 0)
            except DeviceError as error:
                self.failure = str(error)
                self._reopen_at = time.monotonic() + REOPEN_AFTER_S
                self.close()
                return {}
            self.failure = None
        return {name: "\n".join(lines) for name, lines in sections(answer).items()}

    def close(self) -> None:
        self._stream = None
        self._stack.close()

    def _answer(self, what: str, pid: int) -> str:
        device, pids = self._shells.device, self._shells.pids
        if not self._shells.stay_open:
            return device.run(f"{self._functions}\nwhat={what} pid={pid}; answer", ANSWER_TIMEOUT_S).stdout
        if self._stream is None:
            self._stream = self._stack.enter_context(device.stream(f"{self._functions}\n{LOOP}"))
            pids.add(self._stream.pid)
            self._stack.callback(pids.discard, self._stream.pid)
        self._stream.write(f"{what} {pid} {' '.join(map(str, sorted(pids)))}\n".encode())
        if (answer := self._stream.read_until(END.encode(), ANSWER_TIMEOUT_S)) is None:
            raise DeviceError("The shell that reads the sensors was ended.")
        return answer


class AdbSensors:
    def __init__(self, device: Device, watched: Watched, quick: SensorShell, slow: SensorShell) -> None:
        self.missing: dict[str, str] = {}
        self.quick = quick
        self.slow = slow
        self._device = device
        self._watched = watched

    def memory_and_clocks(self) -> dict[str, Any]:
        raw = self._kept(self.quick.ask("quick", self._watched.pid()))
        if "status" not in raw and self._watched.status:
            with suppress(ExecubenchError):
                raw |= self._kept({"server_status": json.dumps(self._watched.status())})
        return self._readings(raw, self.quick, *MEMORY_KEYS.values(), "clocks")

    def processor_times(self) -> dict[str, Any]:
        raw = self._kept(self.quick.ask("processor", self._watched.pid()))
        return self._readings(raw, self.quick, *PROCESSOR_FIELDS)

    def pss(self) -> dict[str, Any]:
        pid = self._watched.pid()
        raw = self._kept(self.slow.ask("pss", pid)) or self._kept(self.slow.ask("meminfo", pid)) if pid else {}
        return self._readings(raw, self.slow, "pss_kib")

    def heat(self) -> dict[str, Any]:
        raw = self._kept(self.slow.ask("heat"))
        if not {"soc_c", "skin_c"} <= parse_readings(raw).keys():
            raw |= self._kept(self.slow.ask("zones"))
        return self._readings(raw, self.slow, "thermal_status", "battery_c", "skin_c", "soc_c")

    def _kept(self, raw: dict[str, str]) -> dict[str, str]:
        kept = {name: self._device.scrubbed(KEEP[name](text)) for name, text in raw.items() if name in KEEP}
        return {name: text for name, text in kept.items() if text}

    def _readings(self, raw: dict[str, str], shell: SensorShell, *expected: str) -> dict[str, Any]:
        found = parse_readings(raw)
        for name in set(expected) - found.keys():
            self.missing.setdefault(name, shell.failure or WHY_MISSING[name])
        return found | {"raw": raw}


@contextmanager
def adb_sensors(shells: SensorShells, watched: Watched) -> Iterator[AdbSensors]:
    quick, slow = shells.open(), shells.open()
    with closing(quick), closing(slow):
        for shell in (quick, slow):
            shell.ask("nothing")  # Opens it, so that the first sample is not late.
        yield AdbSensors(shells.device, watched, quick, slow)
