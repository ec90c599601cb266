"""The energy counters of a PC's processor packages, by Linux's powercap."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from execubench.devices.base import NoMeterError
from execubench.schemas.job import Meter

POWERCAP = Path("/sys/class/powercap")
ABSENT = "this machine has no RAPL counters. Measure on a phone, or on Linux outside a virtual machine"
DENIED = "only root may read RAPL here. Run `sudo chmod o+r /sys/class/powercap/intel-rapl:*/energy_uj`"


class RaplMeter:
    """Only packages count: a core is within its package, and the platform (psys) is around it."""

    def __init__(self) -> None:
        try:
            zones = {(zone / "name").read_text().strip(): zone for zone in sorted(POWERCAP.glob("intel-rapl:*"))}
            self._zones = {name: zone for name, zone in zones.items() if name.startswith("package")}
            wraps = {name: int((zone / "max_energy_range_uj").read_text()) for name, zone in self._zones.items()}
            self.read()
        except PermissionError:
            raise NoMeterError(DENIED) from None
        except (OSError, ValueError):
            raise NoMeterError(ABSENT) from None
        if not wraps:
            raise NoMeterError(ABSENT)
        self.meter = Meter(source="rapl", wraps_uj=wraps)

    def read(self) -> dict[str, Any]:
        return {"counters_uj": {name: int((zone / "energy_uj").read_text()) for name, zone in self._zones.items()}}

    def finish(self) -> Iterable[dict[str, Any]]:
        return ()
