"""Leaves a phone as it was found, even if the cable is pulled or execubench is killed.

How to undo a change is written to the phone before the change is made. A shell there runs that note when it gets the
SIGHUP that adbd sends as a connection ends. If the shell was killed too, the next job does.
"""

import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from execubench.devices.android.parsing import short_lines
from execubench.devices.base import COMMAND_TIMEOUT_S, Device, DeviceError, command
from execubench.schemas.job import PerformanceMode

log = logging.getLogger(__name__)

HOME = "/data/local/tmp/execubench"
NOTES = f"{HOME}/undo"
RUN_NOTE = '[ -f "$note" ] && sh "$note" >/dev/null 2>&1 && rm -f "$note"'
LONGEST_JOB_S = 30 * 24 * 3600

SET_FIXED_PERFORMANCE = "cmd power set-fixed-performance-mode-enabled"
READ_CLOCK_LIMITS = (
    "for d in /sys/devices/system/cpu/cpufreq/policy*; do "
    "echo ${d##*/} $(cat $d/scaling_min_freq $d/scaling_max_freq $d/scaling_governor 2>/dev/null); done"
)
# The power service applies a mode after the command has returned.
SETTLE_S = 0.5


@contextmanager
def undoing(device: Device, undo: str) -> Iterator[None]:
    note = f"note={NOTES}/{secrets.token_hex(8)}"
    guard_script = f"""exec </dev/null
trap '' PIPE
trap 'kill $!; {RUN_NOTE}; exit' HUP
{note}
mkdir -p {NOTES} && {command("print", "-r", "--", undo)} > "$note" && [ -s "$note" ] || exit 1
sleep {LONGEST_JOB_S} >/dev/null 2>&1 &
echo written
wait"""
    with device.stream(guard_script) as guard:
        if guard.read_until(b"written\n", COMMAND_TIMEOUT_S) is None:
            raise DeviceError(f"Can't write to {HOME} on the phone, so its storage may be full. Free some of it.")
        try:
            yield
        finally:
            try:
                if device.run(f"{note}; {RUN_NOTE}").code:
                    log.warning("The phone refused to undo a change, which the next job tries again: %s", undo)
            except DeviceError:
                log.debug("The phone undoes this by itself, or at the next job: %s", undo)


def undo_leftovers(device: Device) -> None:
    device.run(f'for note in {NOTES}/*; do {RUN_NOTE}; rm -f "$note"; done')


@contextmanager
def fixed_performance(device: Device, report: Callable[[PerformanceMode], None]) -> Iterator[None]:
    """Set Android's fixed-performance mode. It can't be queried, so its effect on the clocks' limits is read back."""
    before = _limits(device)
    mode = None
    try:
        with undoing(device, f"{SET_FIXED_PERFORMANCE} false"):
            answer = device.run(f"{SET_FIXED_PERFORMANCE} true")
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
    return short_lines(device.run(READ_CLOCK_LIMITS).stdout)
