"""Notes on a phone that say how to undo each change to it."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from execubench.devices.adb.link import AdbStream, Link
from execubench.devices.base import COMMAND_TIMEOUT_S, Device, DeviceError, command

log = logging.getLogger(__name__)

HOME = "/data/local/tmp/execubench"
NOTES = f"{HOME}/undo"
RUN_NOTE = '[ -f "$note" ] && sh "$note" >/dev/null 2>&1 && rm -f "$note"'
LONGEST_JOB_S = 30 * 24 * 3600
HANG_UP_WAIT_S = 10


@contextmanager
def undoing(device: Device, undo: str) -> Iterator[None]:
    """Leave a phone as it was found, even if the cable is pulled or execubench is killed.

    How to undo a change is written to the phone before the change is made. A shell there runs that note when it gets
    the SIGHUP that adbd sends as a connection ends. If the shell was killed too, the next job does.
    """
    note = _new_note()
    with device.stream(_guard_script(note, undo)) as guard:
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


def undo_notes(device: Device) -> None:
    device.run(f'for note in {NOTES}/*; do {RUN_NOTE}; rm -f "$note"; done')


def undoes_when_cut_off(device: Device, link: Link) -> bool:
    """Make a change and drop its connection, as a pulled cable does. Say whether the phone undid it."""
    marker = f"{HOME}/undo-test"
    with link.service(f"shell,v2,raw:{_guard_script(_new_note(), f'rm -f {marker}')}") as connection:
        AdbStream(link, connection.conn).read_until(b"written\n", COMMAND_TIMEOUT_S)
        if device.run(f"touch {marker}").code:
            raise DeviceError(f"Can't write to {HOME} on the phone.")
    deadline = time.monotonic() + HANG_UP_WAIT_S
    while (is_there := device.run(f"test -f {marker}").code == 0) and time.monotonic() < deadline:
        time.sleep(HANG_UP_WAIT_S / 50)
    undo_notes(device)
    return not is_there


def _new_note() -> str:
    return f"note={NOTES}/{secrets.token_hex(8)}"


def _guard_script(note: str, undo: str) -> str:
    return f"""exec </dev/null
trap '' PIPE
trap 'kill $!; {RUN_NOTE}; exit' HUP
{note}
mkdir -p {NOTES} && {command("print", "-r", "--", undo)} > "$note" && [ -s "$note" ] || exit 1
sleep {LONGEST_JOB_S} >/dev/null 2>&1 &
echo written
wait"""
