"""Android's fixed-performance mode. It can't be queried, so what is read back is its effect on the clocks' limits."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from execubench.devices.adb.undo import undoing
from execubench.devices.android.lines import short_lines
from execubench.devices.base import Device
from execubench.devices.shell import DeviceError
from execubench.schemas.job import PerformanceMode

log = logging.getLogger(__name__)

SWITCH = "cmd power set-fixed-performance-mode-enabled"
LIMITS = (
    "for d in /sys/devices/system/cpu/cpufreq/policy*; do "
    "echo ${d##*/} $(cat $d/scaling_min_freq $d/scaling_max_freq $d/scaling_governor 2>/dev/null); done"
)
# The power service applies a mode after the command has returned.
SETTLE_S = 0.5


@contextmanager
def fixed_performance(device: Device, report: Callable[[PerformanceMode], None]) -> Iterator[None]:
    before = _limits(device)
    mode = None
    try:
        with undoing(device, f"{SWITCH} false"):
            answer = device.run(f"{SWITCH} true")
            # Some systems print their refusal and still exit 0.
            if answer.code or (answer.stdout + answer.stderr).strip():
                raise DeviceError(f"The phone has no fixed-performance mode ({answer.said}). Run without it.")
            time.sleep(SETTLE_S)
            report(mode := PerformanceMode(before=before, during=_limits(device)))
            if mode.during == mode.before:
                log.warning("The phone accepted fixed-performance mode, but its clocks' limits did not change.")
            yield
    finally:
        if mode:
            with suppress(DeviceError):
                time.sleep(SETTLE_S)
                report(mode.model_copy(update={"after": _limits(device)}))


def _limits(device: Device) -> list[str]:
    return short_lines(device.run(LIMITS).stdout)
