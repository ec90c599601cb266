"""Which phones an inspected file fits."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from execubench.devices import registry
from execubench.devices.phones import Phone, find_phones, fit, phone_of
from execubench.devices.specs import GIB
from execubench.errors import ExecubenchError
from execubench.inspection.facts import Json

PHONES_ONLY = "--device judges phones. For this machine, compare the predicted peak with its memory."
RAM = re.compile(r"(\d{1,6}(?:\.\d{1,3})?) ?([GM])(?:i?B)?(?: RAM)?", re.IGNORECASE)
SIZES_GB = (0.25, 64)
# The least share of the marketed size that was left in MemTotal, on phones with up to so many GB.
USABLE_PERCENT = {4: 84, 8: 87, math.inf: 90}


def fits(found: Json, names: Sequence[str], store: Path) -> list[Json]:
    """Judge an inspected file on each of the named phones."""
    if found["kind"] != "pte":
        raise ExecubenchError("A .ptd file does not run by itself. Inspect its .pte, and pass it with --data.")
    judged = []
    for phone in {phone.id: phone for name in names for phone in _phones(name, store)}.values():
        own = fit(found["predicted_peak_bytes"], found["prediction"]["lower_bound_bytes"], phone)
        fitting = [
            other["window"]
            for other in found["prediction"]["other_windows"]
            if fit(other["predicted_peak_bytes"], other["lower_bound_bytes"], phone).verdict == "fits"
        ]
        about = {"id": phone.id, "name": phone.name, "provenance": "derived", **asdict(own)}
        judged.append(about | {"largest_window": max(fitting, default=None) if own.verdict != "fits" else None})
    return judged


def _phones(name: str, store: Path) -> list[Phone]:
    if (kind := registry.kind_of(name)) == "host":
        raise ExecubenchError(PHONES_ONLY)
    if kind == "adb":
        return [phone_of(registry.open_device(name).probe())]
    if size := RAM.fullmatch(unicodedata.normalize("NFKC", name).strip()):
        return [_phone_with(float(size[1]) / (1024 if size[2].upper() == "M" else 1))]
    try:
        return find_phones(name, store)
    except ExecubenchError as error:
        raise type(error)(f"{error} A size of RAM, such as 4GB, will do too.") from None


def _phone_with(gb: float) -> Phone:
    """Return a phone of which only the marketed size of its RAM is known."""
    least, most = SIZES_GB
    if not least <= gb <= most:
        raise ExecubenchError(f"--device: give a phone's RAM, from {least}GB to {most}GB, and not {gb:g}GB.")
    percent = next(percent for limit, percent in USABLE_PERCENT.items() if gb <= limit)
    return Phone(
        id=f"{gb:g}GB",
        name=f"{gb:g} GB phone",
        tier=None,
        android="",
        soc=None,
        soc_name=None,
        topology=None,
        max_mhz=None,
        mem_total_bytes=round(gb * GIB * percent / 100),
        marketed_gb=None,
        source="--device",
    )
