"""The sampler on a stand-in phone with one busy core: how well it keeps time, and what it costs the phone."""

import re
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from execubench.devices.adb.device import AdbDevice
from execubench.devices.adb.sensors import SensorShell, SensorShells, adb_sensors
from execubench.devices.base import Watched
from execubench.harness.recorder import Sampler
from execubench.schemas.protocol import Protocol
from execubench.schemas.sample import SampleRecord
from execubench.store.records import each_line, journal

from .stand_in import with_stand_in

SECONDS = 150
TOLERANCE_MS = 50
TARGET = 0.99


def main() -> bool:
    return with_stand_in(__name__)


def _measure() -> bool:
    device = AdbDevice()
    protocol = Protocol()
    period_ms = protocol.sample_period_ms or 0
    with (
        tempfile.TemporaryDirectory() as folder,
        device.stream("while :; do :; done") as busy,
        adb_sensors(SensorShells(device, stay_open=True), Watched(lambda: busy.pid)) as sensors,
    ):
        with journal(path := Path(folder, "samples.jsonl")) as samples:
            before = _adbd_seconds(device)
            with Sampler(sensors, samples, protocol, time.monotonic_ns).ticking():
                time.sleep(SECONDS)
        costs = {"memory and clocks": _shell_seconds(sensors.quick), "heat": _shell_seconds(sensors.slow)}
        costs["adbd"] = _adbd_seconds(device) - before
        taken = [sample for sample in each_line(path, SampleRecord) if sample.rss_kib and sample.clocks]
    errors = [abs((b.t_ns - a.t_ns) / 1e6 - period_ms) for a, b in pairwise(taken)]
    share = sum(error <= TOLERANCE_MS for error in errors) / max(len(errors), SECONDS * 1000 // period_ms - 1)
    print(f"  {len(taken)} samples; error of the period: median {median(errors):.1f} ms, worst {max(errors):.1f} ms")
    print(f"  within {TOLERANCE_MS} ms: {share:.1%}, target {TARGET:.0%}: {'met' if share >= TARGET else 'MISSED'}")
    parts = ", ".join(f"{name} {seconds / SECONDS:.2%}" for name, seconds in costs.items())
    print(f"  processor time on the stand-in: {sum(costs.values()) / SECONDS:.2%} of one core ({parts})")
    return share >= TARGET


def _shell_seconds(shell: SensorShell) -> float:
    """Its own and its children's, in user and system mode."""
    return sum(60 * int(m) + float(s) for m, s in re.findall(r"(\d+)m([\d.]+)s", shell.ask("times")["times"]))


def _adbd_seconds(device: AdbDevice) -> float:
    fields = device.run("cat /proc/$(pidof adbd)/stat").stdout.split()
    return (int(fields[13]) + int(fields[14])) / 100


if __name__ == "__main__":
    raise SystemExit(not _measure())
