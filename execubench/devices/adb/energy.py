"""A phone's energy: its power rails through Perfetto, or else its battery while that discharges."""

import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from execubench.devices.adb.sensors import END, POWER, SensorShell, SensorShells, screen_in
from execubench.devices.adb.undo import undoing
from execubench.devices.android.energy import in_uah, parse_battery, parse_number, parse_rails
from execubench.devices.android.parsing import positive
from execubench.devices.base import COMMAND_TIMEOUT_S, Device, NoMeterError, Stream, command
from execubench.schemas.job import Meter

PROPERTY = "service call batteryproperties 1 i32"
# The commands for the current and for the charge counter, the freshest source first. `dumpsys` has its own.
CURRENT_SOURCES = {
    "batteryproperties": (f"{PROPERTY} 2", f"{PROPERTY} 1"),
    "cmd battery": ("cmd battery get -f current_now", "cmd battery get counter"),
    "sysfs": tuple(f"cat /sys/class/power_supply/battery/{name}" for name in ("current_now", "charge_counter")),
    "dumpsys": ("true", "true"),
}
# A source whose counter is further than this from that of `dumpsys` has been misread.
COUNTER_TOLERANCE = 0.05
# `dumpsys power` is long.
SCREEN_EVERY = 20
SUSPEND = "setprop power.battery_input.suspended"
SUSPEND_WAIT_S = 3
MIN_LEVEL_TO_SUSPEND = 0.5
WAKE_LOCK = "cmd power set-wakelock {} PARTIAL_WAKE_LOCK"
SCREEN_TIMEOUT = "settings {} system screen_off_timeout"
NEVER_MS = 2**31 - 1
CELLS_VARIABLE = "EXECUBENCH_BATTERY_CELLS"
# These build phones with two cells in series, which report one cell's voltage.
TWO_CELL_MAKERS = ("oppo", "oneplus", "realme", "vivo", "iqoo", "xiaomi", "nubia", "zte", "asus", "honor", "lenovo")

TRACES = "/data/misc/perfetto-traces"
TRACE_START_S = 1
TRACE_CONFIG = (
    "buffers { size_kb: 32768 fill_policy: DISCARD } duration_ms: 18000000 data_sources { config { "
    'name: "android.power" android_power_config { battery_poll_ms: 500 collect_power_rails: true } } }'
)

NO_BATTERY = "the phone has no power rails, and `dumpsys battery` gives no voltage or no state of its charger"
CABLED = "the phone has no power rails and is on a charger. Unplug it, and use adb over Wi-Fi"
CABLED_IN_A_FARM = "the phone has no power rails, and Device Farm keeps it on a charger. Choose a Pixel"
IS_FROZEN = "the battery's reports are frozen. Run `adb shell dumpsys battery reset`"
NO_CURRENT = "the phone has no power rails, and gives neither its battery's current nor its charge counter"
UNKNOWN_CELLS = f"this maker's batteries may have two cells in series. Set {CELLS_VARIABLE} to 1 or 2"


class PhoneMeter:
    """The battery is read beside rails too, for the share of it that a job takes."""

    def __init__(self, meter: Meter, shell: SensorShell, rails: "RailTrace | None") -> None:
        self.meter = meter
        self._shell = shell
        self._rails = rails
        self._polls = count()

    def read(self) -> dict[str, Any]:
        said = self._shell.ask("screen" if next(self._polls) % SCREEN_EVERY == 0 else "battery")
        return _reading(said) if said else {}

    def finish(self) -> Iterable[dict[str, Any]]:
        return self._rails.finish() if self._rails else ()


def _script(source: str) -> str:
    current, counter = CURRENT_SOURCES[source]
    return f"""exec 2>/dev/null
answer() {{
  {{ echo "== current"; {current}; echo; echo "== counter"; {counter}; echo; echo "== battery"; dumpsys battery
  [ $what = screen ] && {{ echo "== power"; {POWER}; }}; }} </dev/null
  echo "
{END}"
}}"""


def _reading(said: dict[str, str]) -> dict[str, Any]:
    fresh = {
        "current": parse_number(said.get("current", "")),
        "charge_uah": in_uah(parse_number(said.get("counter", ""))),
    }
    found = parse_battery(said.get("battery", "")) | {"screen": screen_in(said.get("power", ""))}
    return found | {name: value for name, value in fresh.items() if value is not None}


def read_battery(device: Device) -> dict[str, Any]:
    return parse_battery(device.run("dumpsys battery").stdout)


def current_sources(device: Device) -> Iterator[str]:
    """Yield those that give a current on this phone."""
    battery = read_battery(device)
    for source, commands in CURRENT_SOURCES.items():
        current, counter = (parse_number(device.run(each).stdout) for each in commands)
        charges = in_uah(counter), battery["charge_uah"]
        is_misread = charges[0] and charges[1] and abs(charges[0] / charges[1] - 1) > COUNTER_TOLERANCE
        if (battery["current"] if source == "dumpsys" else current) is not None and not is_misread:
            yield source


def lists_rails(device: Device) -> bool:
    return device.run("dumpsys powerstats | grep -q ChannelId:").code == 0


@contextmanager
def phone_meter(
    device: Device, shells: SensorShells, clock: Callable[[], int], is_rented: bool
) -> Iterator[PhoneMeter]:
    with ExitStack() as stack:
        source = next(current_sources(device), None)
        rails = stack.enter_context(rail_trace(device, clock)) if lists_rails(device) else None
        if rails:
            meter = Meter(source="rails", current_from=source)
        else:
            meter = Meter(source="battery", current_from=source, cells=_discharging(device, source, is_rented, stack))
        _keep_state(device, stack)
        yield PhoneMeter(meter, stack.enter_context(closing(shells.open(_script(source or "dumpsys")))), rails)


def _discharging(device: Device, source: str | None, is_rented: bool, stack: ExitStack) -> int:
    """Make sure that the battery alone feeds the phone, and return how many cells it has in series."""
    battery = read_battery(device)
    if battery["is_frozen"]:
        raise NoMeterError(IS_FROZEN)
    if battery["is_powered"] is None or not battery["voltage_mv"]:
        raise NoMeterError(NO_BATTERY)
    if battery["is_powered"] and is_rented:
        raise NoMeterError(CABLED_IN_A_FARM)
    if battery["is_powered"] and not stack.enter_context(charging_suspended(device)):
        raise NoMeterError(CABLED)
    if not (source or battery["charge_uah"]):
        raise NoMeterError(NO_CURRENT)
    given = os.environ.get(CELLS_VARIABLE, "").strip()
    if given in ("1", "2"):
        return int(given)
    if given:
        raise NoMeterError(f"{CELLS_VARIABLE} is neither 1 nor 2. Set it to the cells that the battery has in series")
    if str(device.record.facts["manufacturer"].value).lower() in TWO_CELL_MAKERS:
        raise NoMeterError(UNKNOWN_CELLS)
    return 1


@contextmanager
def charging_suspended(device: Device) -> Iterator[bool]:
    """Ask the phone to ignore its charger, and yield whether it does. It is up to the maker."""
    if (read_battery(device)["level"] or 0) < MIN_LEVEL_TO_SUSPEND:
        yield False
        return
    # Before Android 13 the shell may not set it, and a note that can't be carried out would stay.
    with undoing(device, f"{SUSPEND} false; true"):
        deadline = time.monotonic() + (0 if device.run(f"{SUSPEND} true").code else SUSPEND_WAIT_S)
        while (is_powered := read_battery(device)["is_powered"]) and time.monotonic() < deadline:
            time.sleep(SUSPEND_WAIT_S / 10)
        yield is_powered is False


def _keep_state(device: Device, stack: ExitStack) -> None:
    """Keep a lit screen on, since its draw is in both the idle and the load. Keep a dark phone from sleeping."""
    if device.conditions(None).screen != "on":
        stack.enter_context(undoing(device, f"{WAKE_LOCK.format('release')}; true"))
        device.run(WAKE_LOCK.format("acquire"))
    elif timeout_ms := positive(device.run(SCREEN_TIMEOUT.format("get")).stdout.strip()):
        stack.enter_context(undoing(device, f"{SCREEN_TIMEOUT.format('put')} {timeout_ms}"))
        device.run(f"{SCREEN_TIMEOUT.format('put')} {NEVER_MS}")


class RailTrace:
    def __init__(self, device: Device, stream: Stream, pid: str, file: str, clock: Callable[[], int]) -> None:
        self._device = device
        self._stream = stream
        self._pid = pid
        self._file = file
        before_ns = clock()
        uptime = device.run("cat /proc/uptime").stdout.partition(" ")[0]
        self._boot_ns = (before_ns + clock()) // 2 - round(float(uptime) * 1e9)

    def finish(self) -> Iterator[dict[str, Any]]:
        """Stop the trace, and yield its readings on the job's clock. The trace names the phone, and is not kept."""
        self._device.run(command("kill", "-s", "TERM", self._pid))
        self._stream.finish(COMMAND_TIMEOUT_S)
        with tempfile.TemporaryDirectory() as folder:
            self._device.pull(self._file, trace := Path(folder, "trace"))
            for time_ms, counters in parse_rails(trace.read_bytes()):
                if (t_ns := self._boot_ns + time_ms * 1_000_000) >= 0:
                    yield {"t_ns": t_ns, "counters_uj": counters}


@contextmanager
def rail_trace(device: Device, clock: Callable[[], int]) -> Iterator[RailTrace | None]:
    """Yield None if Perfetto does not start."""
    file = f"{TRACES}/execubench-{secrets.token_hex(8)}"
    start = f"{command('print', '-r', '--', TRACE_CONFIG)} | perfetto --txt -c - -o {file} & echo $!; wait"
    with undoing(device, f"rm -f {file}"), device.stream(start) as stream:
        pid = stream.read_until(b"\n", COMMAND_TIMEOUT_S) or ""
        time.sleep(TRACE_START_S)
        trace = None
        with suppress(ValueError):  # The phone hides its uptime.
            if device.run(command("kill", "-0", pid)).code == 0:
                trace = RailTrace(device, stream, pid, file, clock)
        yield trace
