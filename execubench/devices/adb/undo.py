"""Leaves a phone as it was found, even if the cable is pulled or execubench is killed.

How to undo a change is written to the phone before the change is made. A shell there runs that note when it gets the
SIGHUP that adbd sends as a connection ends. If the shell was killed too, the next job does.
"""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from execubench.devices.base import COMMAND_TIMEOUT_S, Device
from execubench.devices.shell import DeviceError, command

log = logging.getLogger(__name__)

HOME = "/data/local/tmp/execubench"
NOTES = f"{HOME}/undo"
RUN_NOTE = '[ -f "$note" ] && sh "$note" >/dev/null 2>&1 && rm -f "$note"'
LONGEST_JOB_S = 30 * 24 * 3600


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
