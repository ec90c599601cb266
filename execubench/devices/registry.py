"""Devices by the names that plans use, and their locks. A new form is one module and one line here."""

import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from execubench.common.locks import lock_file, try_lock
from execubench.errors import ExecubenchError, choices_hint

if TYPE_CHECKING:
    from execubench.devices.base import Device

log = logging.getLogger(__name__)

# By what stands before the colon of a name. Each is imported when it is used.
FORMS = {
    "host": "execubench.devices.host:Host",
    "adb": "execubench.devices.adb.device:AdbDevice",
}

WAIT_S = 6 * 3600
POLL_S = 0.2


def kind_of(name: str) -> str:
    return name.partition(":")[0].strip().casefold()


def checked_device(name: str) -> str:
    """Return a device's name as records spell it. An error does not repeat it, since it may be a serial number."""
    kind = kind_of(name)
    address = name.partition(":")[2].strip()
    if kind == "farm":
        return f"farm:{address}"
    if kind not in FORMS:
        spellings = [spelling for each in FORMS for spelling in _form(each).spellings]
        raise ExecubenchError(f"There is no such kind of device. {choices_hint(kind, [*spellings, 'farm:NAME'])}")
    return f"{kind}:{_form(kind).checked_address(address)}" if address else kind


def open_device(name: str) -> "Device":
    name = checked_device(name)
    if kind_of(name) == "farm":
        raise ExecubenchError("A phone in Device Farm can't be reached from here. Use `execubench devicefarm probe`.")
    return _form(kind_of(name))(name)


def _form(kind: str) -> "type[Device]":
    return cast("type[Device]", resolve_name(FORMS[kind]))


def using(device: "Device") -> AbstractContextManager[None]:
    """Hold a device for one job, against all execubench processes of this machine, whatever their cache or store."""
    return _locked(device.lock_name, fcntl.LOCK_EX)


@contextmanager
def between_measurements() -> Iterator[None]:
    """Delay measurements on this machine, for work that would slow one. Several such blocks can go on at once."""
    with _locked("host", fcntl.LOCK_SH):
        yield


@contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    with lock_file(name) as descriptor:
        _acquire(descriptor, mode)
        yield


def _acquire(descriptor: int, mode: int) -> None:
    started = time.monotonic()
    said = False
    while (waited_s := time.monotonic() - started) < WAIT_S:
        if try_lock(descriptor, mode):
            return
        if waited_s > 2 and not said:
            log.info("Waiting for another execubench process that is using this device")
            said = True
        time.sleep(POLL_S)
    raise ExecubenchError(f"Another execubench process has held the device for {WAIT_S // 3600} hours. Stop it.")
