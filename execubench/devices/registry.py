"""Devices by the names that plans use. A new form is one module and one line here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from execubench.errors import ExecubenchError, choices_hint

if TYPE_CHECKING:
    from execubench.devices.base import Device

# By what stands before the colon of a name. Each is imported when it is used.
FORMS = {
    "host": "execubench.devices.host:Host",
    "adb": "execubench.devices.adb.device:AdbDevice",
}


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
